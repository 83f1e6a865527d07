# @package _global_
# Generated English and German sentences, learnt in under a minute.
defaults:
  - override /model: micro
  - _self_

dataset:
  name: toy
  languages: [en, de]
  vocab_size: 600

trainer:
  batch_tokens: 512
  micro_batch_tokens: 512
  max_steps: 400
  eval_every: 200
  save_every: 100

optimizer:
  warmup_steps: 100
  factor: 0.5
