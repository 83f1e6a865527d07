# @package _global_
# Our best `tiny` on Multi30k en-de: the dataset's defaults with more noise and a decay to zero.
# docs/figures.md has its scores.
defaults:
  - override /dataset: multi30k
  - _self_

model:
  dropout: 0.25
  spans: learned

optimizer:
  decay_power: 1

trainer:
  max_epochs: 48
  subword_sampling: 0.05
