name: fedwin
keep_last: 3
early_win: false
dcn:
  start_weight: 0.8
episodes:
  every: 2
  steps: 20
  lr: 0.005
  shift: spread
