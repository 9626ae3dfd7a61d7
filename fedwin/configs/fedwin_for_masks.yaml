# On retinal vessels, WIN alone in the early stages scored higher than the classifiers' settings.
early_win: true
keep_last: 2
dcn:
  start_weight: 0.2
episodes:
  every: 5
  steps: 30
  lr: 0.001
  shift: fixed
