# @package _global_
# Wu et al. (2021), Multi30k en-de. Published: 41.02 BLEU on test2016, lower-cased and tokenised.
# Not reproduced by us.
defaults:
  - override /graph: dense
  - override /optimizer: noam
  - override /dataset: multi30k
  - _self_

dataset:
  exclude_held_out: false # the published training data, whole
  vocab_size: 10000

model:
  norm: post
  positions: absolute
  dropout: 0.3

optimizer:
  peak_rate: 0.005
  warmup_steps: 2000
  hold_steps: 0

trainer:
  batch_tokens: 8192
  max_steps: 8000
  max_epochs: null
  eval_every: 60 # about an epoch
  save_every: 60
  ema: false
  average_last: 10
