# @package _global_
# The second of two phases: go on from a sentence model, on windows of a document.
init_from: ???

dataset:
  context: 512

optimizer:
  warmup_steps: 100
  peak_rate: 0.0002 # safe for `base`; smaller models take more

trainer:
  max_epochs: 10
