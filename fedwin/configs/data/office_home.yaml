# Office-Home, in its makers' packaging or Dassl's.
layout: office_home
image_size: 224
