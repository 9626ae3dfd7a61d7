# @package _global_
# Glaucoma. data.path holds a folder for each data set, and sources=[lag] names the one that trains.
defaults:
  - shared/win_binary
  - override /model: resnet50
  - override /method: win_win
  - _self_
rounds: 240
train:
  warmup: 0.0208333  # 5 epochs
protocol: train_on_one
methods: [fedavg, instance_norm, win_win, ibn_a, ibn_b, group_norm, mixstyle, deepall]
