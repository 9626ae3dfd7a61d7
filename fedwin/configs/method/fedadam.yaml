name: fedadam
args:
  lr: 0.01
  beta1: 0.9
  beta2: 0.99
  tau: 0.001
