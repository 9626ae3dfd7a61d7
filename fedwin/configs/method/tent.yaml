name: tent
args:
  lr: 0.001
