name: group_norm
args:
  groups: 32
