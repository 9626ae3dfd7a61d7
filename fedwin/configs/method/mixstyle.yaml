name: mixstyle
keep_last: 2
args:
  probability: 0.5
  alpha: 0.1
