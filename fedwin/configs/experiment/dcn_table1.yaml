# @package _global_
# PACS, leaving one domain out. The table's lower half is model=resnet50.
defaults:
  - shared/dcn
  - override /data: pacs
  - override /model: resnet18
  - override /method: dcn
  - _self_
train:
  autoencoder_lr: 0.0001
