# @package _global_
# Camelyon17. The paper trains for 50, 50, 40, 25 and 25 epochs at its five hospitals.
defaults:
  - shared/win_binary
  - override /data: camelyon17
  - override /model: resnet50
  - override /method: win_win
  - _self_
rounds: 50
train:
  warmup: 0.1  # 5 epochs
protocol: train_on_one
methods: [fedavg, instance_norm, win_win, deepall]
