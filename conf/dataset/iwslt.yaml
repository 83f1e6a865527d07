# @package _global_
# IWSLT15 Chinese-English TED talks (WIT3), as documents, set as in the BP-Transformer paper.
defaults:
  - override /model: base
  - override /graph: bpt_clip3
  - _self_

dataset:
  name: iwslt
  source_lang: zh
  target_lang: en
  languages: [zh, en]
  prefix: 2015-01.tgz/2015-01/texts/zh/en/zh-en.tgz/zh-en/
  train: train.tags.zh-en.{lang}
  dev: IWSLT15.TED.dev2010.zh-en.{lang}.xml
  test:
    - IWSLT15.TED.tst2010.zh-en.{lang}.xml
    - IWSLT15.TED.tst2011.zh-en.{lang}.xml
    - IWSLT15.TED.tst2012.zh-en.{lang}.xml
    - IWSLT15.TED.tst2013.zh-en.{lang}.xml
  instructions: >-
    It has no direct address: fetch the 2015-01 release from https://wit3.fbk.eu (its inner
    archive zh-en.tgz is enough), or use dataset=iwslt17, which downloads.
  checksums: # none is published
    2015-01.tgz: null
    zh-en.tgz: null
  vocab_size: 16000
  joint_vocab: false
  context: 64

trainer:
  batch_tokens: 2048 # about the published 32 windows
  micro_batch_tokens: 2048
  max_steps: null
  max_epochs: 30
  eval_every: 2000
  save_every: 2000

optimizer:
  warmup_steps: 8000
  factor: 1.0
