# WIN without its window is instance norm.
name: win
window:
  enabled: false
