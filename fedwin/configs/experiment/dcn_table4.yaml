# @package _global_
# DCN's two halves, on PACS.
defaults:
  - dcn_table1
  - _self_
methods: [fedavg, rescaling, standardisation, dcn]
variants:
  rescaling: method=dcn method.dcn.standardise=false
  standardisation: method=dcn method.dcn.rescale=false
