# @package _global_
# Your own files: set dataset.path, dataset.source_lang and dataset.target_lang.
defaults:
  - override /model: tiny
  - _self_

dataset:
  name: custom

trainer:
  batch_tokens: 2048
  micro_batch_tokens: 2048
  max_epochs: 40
  eval_every: 500
  save_every: 500

optimizer:
  warmup_steps: 400
  factor: 0.68
