# @package _global_
# Ye et al. (2019), IWSLT15 zh-en documents. Published: 19.84 BLEU, tokenised. Not reproduced by us.
defaults:
  - override /dataset: iwslt
  - _self_

dataset:
  exclude_held_out: false # the published training data, whole

model:
  spans: learned
  norm: post
  tie: none
  activation_dropout: 0.1
  attention_dropout: 0.1
  classifier_dropout: 0.1

trainer:
  clip_norm: null
