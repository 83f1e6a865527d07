# @package _global_
# Vaswani et al. (2017), WMT14 en-de. Published: 27.3 BLEU, tokenised. Not reproduced by us.
defaults:
  - override /graph: dense
  - override /dataset: wmt
  - _self_

dataset:
  exclude_held_out: false # the published training data, whole

model:
  norm: post
  positions: absolute

optimizer:
  factor: 1.0

trainer:
  batch_tokens: 25000
  micro_batch_tokens: 3200 # eight a step, one for each of the paper's GPUs
  max_steps: 100000
  max_epochs: null

decoding:
  beam: 4
  length_penalty: 0.6
