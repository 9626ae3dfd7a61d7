# @package _global_
# VLCS, leaving one domain out. The paper's figures are the group `test`.
defaults:
  - shared/dcn
  - override /data: vlcs
  - override /model: resnet18
  - override /method: dcn
  - _self_
train:
  lr: 0.00005
  autoencoder_lr: 0.00005
group_by: split
