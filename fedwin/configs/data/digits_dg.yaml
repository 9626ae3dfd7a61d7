# Digits-DG. A mirrored digit is no digit.
layout: digits_dg
image_size: 32
augment:
  crop: 0.85
  flip: false
  vertical_flip: false
  rotation: 10
