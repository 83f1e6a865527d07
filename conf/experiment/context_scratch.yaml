# @package _global_
# Both phases from random weights. A small new model learns too slowly from the long windows,
# running text and masked words of experiment=context.
dataset:
  context: 128
  overlap: 0.1

model:
  target_context: false

trainer:
  context_weight: 1.0
  sentence_share: 1.0
  sentence_phase: 0.25
