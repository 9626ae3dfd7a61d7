# Retinal photographs: the camera's black margin is trimmed and the field stays round.
# Crops are mild, to keep the disc and the macula.
image_size: 128
trim_border: true
fit: pad
augment:
  crop: 0.85
  vertical_flip: false
  rotation: 15
  hue: 0.03
