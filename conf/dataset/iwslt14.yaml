# @package _global_
# IWSLT14 German-English TED talks (WIT3), in their original case. The test set is fairseq's;
# docs/training.md says how the training and dev sets differ.
defaults:
  - override /model: small
  - _self_

dataset:
  name: iwslt14
  source_lang: de
  target_lang: en
  languages: [de, en]
  prefix: de-en.tgz/de-en/
  train: train.tags.de-en.{lang}
  dev_every: 23
  test:
    - IWSLT14.TED.dev2010.de-en.{lang}.xml
    - IWSLT14.TEDX.dev2012.de-en.{lang}.xml
    - IWSLT14.TED.tst2010.de-en.{lang}.xml
    - IWSLT14.TED.tst2011.de-en.{lang}.xml
    - IWSLT14.TED.tst2012.de-en.{lang}.xml
  urls:
    - https://dl.fbaipublicfiles.com/fairseq/data/iwslt14/de-en.tgz
  checksums:
    de-en.tgz: null # none is published
  vocab_size: 10000

trainer:
  batch_tokens: 4096
  micro_batch_tokens: 4096
  max_steps: 50000
  eval_every: 1000
  save_every: 1000

optimizer:
  warmup_steps: 4000
  factor: 0.72 # a peak rate of 0.0005 at width 512
