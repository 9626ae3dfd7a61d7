# @package _global_
# An image has a target at every pixel, so a small batch is enough, and gives a round more steps.
model:
  name: unet
data:
  augment:
    twice: false
train:
  batch_size: 4
  optimizer: adamw
  lr: 0.005
  weight_decay: 0.01
