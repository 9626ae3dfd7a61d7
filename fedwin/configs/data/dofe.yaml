# The four sites of the DoFE fundus set. Its makers' loader also takes the nearest of the three levels.
defaults:
  - disc_cup
  - _self_
layout: dofe
image_size: 256
mask_values: {"255": 0, "128": 1, "0": 2}
snap_masks: true
