# @package _global_
# Teaches a model to use a translation memory. In the run, its memory is the training corpus.
defaults:
  - override /graph: recall

trainer:
  context_weight: 0.5 # the retrieved pairs are computed anyway, so it learns from them too
