# @package _global_
# Office-Home, leaving one domain out.
defaults:
  - shared/dcn
  - override /data: office_home
  - override /model: resnet18
  - override /method: dcn
  - _self_
data:
  val_fraction: 0.1
