# @package _global_
# Digits-DG, leaving one domain out. The paper gives no learning rate.
defaults:
  - shared/win
  - override /data: digits_dg
  - override /model: resnet18
  - override /method: win_win
  - _self_
rounds: 180
train:
  batch_size: 64
  lr: 0.05
  schedule: cosine
methods: [fedavg, instance_norm, win_win]
