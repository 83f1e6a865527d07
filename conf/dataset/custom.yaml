# @package _global_
# Your own files: set dataset.path, dataset.source_lang and dataset.target_lang.
defaults:
  - override /model: tiny
  - override /optimizer: muon
  - _self_

dataset:
  name: custom

trainer:
  batch_tokens: 2048
  max_epochs: 40
  eval_every: 500
  save_every: 500
  ema: true

optimizer:
  warmup_steps: 200
  hold_steps: 300
  factor: 0.48 # for optimizer=noam: a peak rate of 0.003 at width 128
