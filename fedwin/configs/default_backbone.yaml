# DINOv2 ViT-S/14, the probes' default network. With this file, a run's settings and their hash are known
# before anything is fetched, and what is fetched must have this digest.
pretrained: hf-hub:facebook/dinov2-small
weights_sha256: ae1e99fcefd534ed978cdeb8326f08030c96e28b7a81ffcbc98a857c84d14be1
image_size: 224
architecture:
  model_type: dinov2
  hidden_size: 384
  num_hidden_layers: 12
  num_attention_heads: 6
  mlp_ratio: 4
  patch_size: 14
  image_size: 518  # of its position embeddings
  hidden_act: gelu
  layer_norm_eps: 0.000001
  qkv_bias: true
  use_swiglu_ffn: false
