name: fedprox
args:
  mu: 0.01
