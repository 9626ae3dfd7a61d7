# @package _global_
# WIN's two settings, one at a time, on Table I's data. `win` has r = 0.7 and alpha = 0.1.
defaults:
  - win_table1
  - _self_
compare_to: instance_norm
methods: [instance_norm, win, r_0.1, r_0.3, r_0.5, r_0.9, alpha_0.3, alpha_0.5, alpha_0.7, alpha_1, deepall]
variants:
  r_0.1: method=win method.window.ratio=0.1
  r_0.3: method=win method.window.ratio=0.3
  r_0.5: method=win method.window.ratio=0.5
  r_0.9: method=win method.window.ratio=0.9
  alpha_0.3: method=win method.window.alpha=0.3
  alpha_0.5: method=win method.window.alpha=0.5
  alpha_0.7: method=win method.window.alpha=0.7
  alpha_1: method=win method.window.alpha=1
