# @package _global_
# Ye et al. (2019), WMT14 en-de. Published: 27.6 sacreBLEU with `--tokenize intl`, dense 27.2.
# Not reproduced by us.
defaults:
  - override /dataset: wmt
  - _self_

dataset:
  exclude_held_out: false # the published training data, whole

model:
  spans: learned
  norm: post
  activation_dropout: 0.1
  attention_dropout: 0.1
  classifier_dropout: 0.1

trainer:
  clip_norm: null
