# Stained tissue: it has no up or left, its scale matters, and stains differ between laboratories.
image_size: 96
fit: crop
augment:
  crop: 0.9
  flip: true
  vertical_flip: true
  rotation: 180
  hue: 0.08
  channel_gain: 0.1
