# @package _global_
# The WIN paper's binary classification: train at one site, and test at the others.
defaults:
  - win
  - _self_
data:
  augment:
    crop: 0.765625  # 224 x 224 of 256 x 256
    fixed_crop: true
    flip: true
train:
  batch_size: 64
  lr: 0.003
  nesterov: true
  weight_decay: 0.00001
  schedule: cosine
seeds: [0]
