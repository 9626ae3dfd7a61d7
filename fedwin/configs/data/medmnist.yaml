# A MedMNIST .npz file is one site: num_clients divides it. Several of the sets have sides that matter.
layout: medmnist
image_size: 32
augment:
  crop: 0.85
  flip: false
  vertical_flip: false
