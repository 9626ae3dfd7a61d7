name: fedwin
keep_last: 2
dcn:
  start_weight: 0.2
