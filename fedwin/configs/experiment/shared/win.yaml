# @package _global_
# What the WIN authors' program does. Its norms have no scale and shift. Its consistency term is 0.3 times
# the sum over a batch of 64, which is 19.2 times the mean.
defaults:
  - paper
  - _self_
method:
  affine: false
  consistency: 19.2
