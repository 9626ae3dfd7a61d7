# @package _global_
model:
  name: resnet50
train:
  optimizer: adamw
  lr: 0.001
  weight_decay: 0.01
  autoencoder_lr: 0.0003
