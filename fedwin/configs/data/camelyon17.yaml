# Camelyon17-WILDS. Its official unseen hospitals are center_1 (validation) and center_2 (test).
# The label describes a patch's central third, which these crops keep.
defaults:
  - histology
  - _self_
layout: camelyon17
positive_class: tumor
