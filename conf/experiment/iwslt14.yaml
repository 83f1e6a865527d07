# @package _global_
# fairseq's IWSLT14 de-en baseline. Published: about 34.9 BLEU, lower-cased and tokenised.
# Not reproduced by us.
defaults:
  - override /graph: dense
  - override /dataset: iwslt14
  - _self_

dataset:
  exclude_held_out: false # the published training data, whole

model:
  norm: post
  positions: absolute
  tie: target

optimizer:
  epsilon: 1.0e-8
  weight_decay: 1.0e-4

trainer:
  clip_norm: null
