# CIFAR-10 or CIFAR-100 in the binary version. It is one site: num_clients divides it.
layout: cifar
image_size: 32
