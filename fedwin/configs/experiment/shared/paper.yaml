# @package _global_
# What both papers do: central training, an epoch a round, plain cross-entropy, and no colour changes.
pooled: true
data:
  image_size: 224
  augment:
    crop: 1
    flip: false
    vertical_flip: false
    rotation: 0
    brightness: 0
    contrast: 0
    saturation: 0
    hue: 0
    channel_gain: 0
    twice: false
train:
  epochs: 1
  optimizer: sgd
  momentum: 0.9
  nesterov: false
  weight_decay: 0.0005
  clip: 0
  balance: false
seeds: [0, 1, 2, 3, 4]
