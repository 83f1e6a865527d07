# @package _global_
# The Multi30k setting in the code of Ye et al. (2019). They give no score. Not run by us.
defaults:
  - override /model: base
  - override /optimizer: noam
  - override /dataset: multi30k
  - _self_

dataset:
  exclude_held_out: false # the published training data, whole
  joint_vocab: false

model:
  spans: learned
  norm: post
  tie: none
  activation_dropout: 0.1
  attention_dropout: 0.1
  classifier_dropout: 0.1

optimizer:
  factor: 1.0
  warmup_steps: 4000
  hold_steps: 0
  l2: 5.0e-5

trainer:
  batch_tokens: 2048 # about the published 128 sentences
  max_epochs: 40
  clip_norm: null
  ema: false
  average_last: 5
