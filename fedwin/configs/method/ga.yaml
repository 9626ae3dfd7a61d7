name: ga
args:
  step: 0.2
