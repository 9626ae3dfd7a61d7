# @package _global_
# The ablations, on Table I's data.
defaults:
  - win_table1
  - _self_
compare_to: global
methods: [win, unmixed, mean_only, variance_only, global, block, pixel, mask, speckle,
  win_win, win_win_unmixed, win_win_features, deepall]
variants:
  unmixed: method=win method.window.mix=false
  mean_only: method=win method.window.mix=false method.window.moments=mean
  variance_only: method=win method.window.mix=false method.window.moments=variance
  global: method=win method.window.mix=false method.window.region=global
  block: method=win method.window.mix=false method.window.region=block
  pixel: method=win method.window.mix=false method.window.region=pixel
  mask: method=win method.window.mix=false method.window.region=mask
  speckle: method=win method.window.mix=false method.window.region=speckle
  win_win_unmixed: method=win_win method.window.mix=false
  win_win_features: method=win_win method.consistency_on=features method.consistency=1
