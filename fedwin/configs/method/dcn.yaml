name: dcn
objective: win
keep_last: 1
early_win: false
window:
  enabled: false
