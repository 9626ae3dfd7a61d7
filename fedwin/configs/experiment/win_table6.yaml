# @package _global_
# Optic disc and cup on the DoFE set, leaving one site out. The paper's figures are the group `test`.
defaults:
  - shared/win
  - override /data: dofe
  - override /model: unet
  - override /method: win
  - _self_
task: segmentation
rounds: 80
method:
  consistency: 4.8  # 0.3 for each image of a batch
model:
  args:
    widths: [16, 32, 64, 128, 256]
data:
  image_size: 256
  augment:
    crop: 0.444  # at least 256 x 256 of 384 x 384
train:
  batch_size: 16
  optimizer: adamw
  lr: 0.001
  beta2: 0.99
  weight_decay: 0
  schedule: step
  milestones: [0.75]
  decay: 0.2
group_by: split
methods: [fedavg, instance_norm, win]
