# Radiographs: grey, with the whole film kept. Never mirrored, since the heart's side is a finding.
image_size: 224
greyscale: true
fit: pad
augment:
  crop: 0.9
  flip: false
  vertical_flip: false
  rotation: 7
  brightness: 0.2
  contrast: 0.2
  gamma: 0.2
  saturation: 0
  hue: 0
  channel_gain: 0
  grey: 0
