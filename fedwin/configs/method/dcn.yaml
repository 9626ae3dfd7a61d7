name: dcn
objective: win
keep_last: 1
window:
  enabled: false
