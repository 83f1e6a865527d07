# @package _global_
# Teaches a sentence model to use context. Without init_from, the run first trains one.
defaults:
  - override /graph: bpt_k32

dataset:
  context: 2048
  overlap: 0.1

model:
  spans: pooled
  running_text: true

trainer:
  min_context: 128
  word_masking: 0.1
  context_weight: 0.5
  sentence_phase: 0.5

decoding:
  batch_tokens: 8192 # few windows fit a batch, and each has one sentence in search at a time
