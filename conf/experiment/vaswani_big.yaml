# @package _global_
# Vaswani et al. (2017), WMT14 en-de. Published: 28.4 BLEU, tokenised. Not reproduced by us.
defaults:
  - vaswani_base
  - override /model: big
  - _self_

trainer:
  max_steps: 300000
  average_last: 20
