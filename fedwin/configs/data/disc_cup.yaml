# Masks of the optic disc: class 1 is the rim and class 2 the cup, and the disc is both.
image_size: 128
masks: true
augment:
  flip: true  # a mirrored left eye is a right eye
structures:
  disc: [1, 2]
  cup: [2]
