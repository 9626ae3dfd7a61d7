# @package _global_
# CIFAR-10, scored on evaluate_on=CIFAR-10-C. CIFAR-100 takes rounds=200.
defaults:
  - shared/win_binary
  - override /data: cifar
  - override /model: resnet18
  - override /method: win_win
  - _self_
rounds: 180
select: last  # the validation images are the test set
model:
  mean: [0.5, 0.5, 0.5]
  std: [0.5, 0.5, 0.5]
train:
  lr: 0.3
  weight_decay: 0.0005
