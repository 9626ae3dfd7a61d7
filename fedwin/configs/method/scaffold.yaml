name: scaffold
args:
  lr: 1.0
