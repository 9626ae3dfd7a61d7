# @package _global_
method:
  name: scaffold
  args:
    lr: 1.0
train:
  optimizer: sgd
