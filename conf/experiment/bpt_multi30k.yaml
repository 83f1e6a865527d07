# @package _global_
# The Multi30k setting of the BP-Transformer's authors. They give no figure, rate or warm-up, so
# the schedule is Vaswani's. Not run by us.
defaults:
  - override /model: base
  - override /optimizer: noam
  - override /dataset: multi30k
  - _self_

model:
  norm: post
  attention_dropout: 0.1
  classifier_dropout: 0.1

optimizer:
  factor: 1.0
  warmup_steps: 4000
  hold_steps: 0
  weight_decay: 5.0e-5

trainer:
  batch_tokens: 2048 # about the published 128 sentences
  max_epochs: 40
  ema: false
  average_last: 5
