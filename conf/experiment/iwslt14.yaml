# @package _global_
# The usual IWSLT14 de-en baseline. Published: about 34.9 BLEU, lower-cased and tokenised.
# Not reproduced by us.
defaults:
  - override /graph: dense
  - override /dataset: iwslt14
  - _self_

model:
  norm: post
  positions: absolute
