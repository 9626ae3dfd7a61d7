# PACS, with its official lists where they lie beside the images.
layout: pacs
image_size: 224
