# @package _global_
# Where DCN goes, on PACS. ResNet-18's stage 0 is its stem, which goes with its first block.
defaults:
  - dcn_table1
  - _self_
methods: [fedavg, model_a, model_b, model_c, model_d, model_e, model_f]
variants:
  model_a: method=dcn method.stages=[0,1]
  model_b: method=dcn method.stages=[0,1,2]
  model_c: method=dcn method.stages=[2,3]
  model_d: method=dcn method.stages=[0,1,2,3]
  model_e: method=dcn method.stages=[2,3,4]
  model_f: method=dcn method.stages=[0,1,2,3,4]
