# VLCS, in DomainBed's packaging or Dassl's.
layout: vlcs
image_size: 224
