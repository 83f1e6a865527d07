# @package _global_
# Generated documents in which pronouns, register and word choice depend on earlier sentences.
defaults:
  - override /model: micro
  - override /optimizer: muon
  - _self_

dataset:
  name: toy_documents
  languages: [en, de]
  exclude_held_out: false # its few sentences recur by design: it is the documents that are unseen
  vocab_size: 620
  context: 128 # every document fits one window

trainer:
  batch_tokens: 1024
  micro_batch_tokens: 1024
  max_steps: 1000
  eval_every: 250
  save_every: 250

optimizer:
  warmup_steps: 100
  factor: 0.5
