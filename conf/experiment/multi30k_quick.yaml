# @package _global_
# `multi30k_best` in about half the epochs, so with less noise and with pooled spans.
# docs/figures.md has its scores.
defaults:
  - override /dataset: multi30k
  - _self_

optimizer:
  decay_power: 1

trainer:
  max_epochs: 26
  subword_sampling: 0.02
  eval_every: 1000
