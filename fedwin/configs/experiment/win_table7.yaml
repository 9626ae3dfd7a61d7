# @package _global_
# Re-identification: train on one data set, and rank the other's gallery with evaluate_on=. Its other network is model=osnet.
defaults:
  - shared/win
  - override /data: market1501
  - override /model: resnet50
  - override /method: win
  - _self_
rounds: 60
select: last
method:
  consistency: 9.6  # 0.3 for each image of a batch
  window:
    ratio: 0.5
data:
  image_size: [256, 128]
  val_fraction: 0
  augment:
    flip: true
train:
  batch_size: 32
  lr: 0.05
  schedule: step
  milestones: [0.333333, 0.666666]
  decay: 0.1
