# @package _global_
# The DCN paper's training. It has no episodes at a server, and keeps every source's statistics.
defaults:
  - paper
  - _self_
rounds: 30
select: best
model:
  pretrained: ${model.name}.tv_in1k  # torchvision's ImageNet weights
method:
  bank: per_site
  episodes:
    every: 0
data:
  augment:
    crop: 0.8
    flip: true
    rand_augment: 0.5
train:
  batch_size: 32
  lr: 0.001
  autoencoder_lr: 0.001
  schedule: step
  milestones: [0.8]
  decay: 0.1
methods: [fedavg, dcn]
