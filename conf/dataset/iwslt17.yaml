# @package _global_
# IWSLT17 TED talks (WIT3), as documents: Chinese or German, to or from English.
defaults:
  - override /model: base
  - _self_

dataset:
  name: iwslt17
  source_lang: zh
  target_lang: en
  languages: [zh, de, en]
  prefix: "{xx}-en.tgz/{xx}-en/"
  train: train.tags.{xx}-en.{lang}
  dev: IWSLT17.TED.dev2010.{xx}-en.{lang}.xml
  test:
    - IWSLT17.TED.tst2010.{xx}-en.{lang}.xml
    - IWSLT17.TED.tst2011.{xx}-en.{lang}.xml
    - IWSLT17.TED.tst2012.{xx}-en.{lang}.xml
    - IWSLT17.TED.tst2013.{xx}-en.{lang}.xml
    - IWSLT17.TED.tst2014.{xx}-en.{lang}.xml
    - IWSLT17.TED.tst2015.{xx}-en.{lang}.xml
  urls:
    - https://raw.githubusercontent.com/hlt-mt/WIT3/master/archive/2017-01-trnted/texts/zh/en/zh-en.tgz
    - https://raw.githubusercontent.com/hlt-mt/WIT3/master/archive/2017-01-trnted/texts/de/en/de-en.tgz
  checksums:
    zh-en.tgz: 1c0ae40171d52593df8a6963d3828116
    de-en.tgz: ca2b94d694150d4d6c5dc64c200fa589
  vocab_size: 16000
  joint_vocab: false
  context: 64

trainer:
  batch_tokens: 2048
  micro_batch_tokens: 2048
  max_steps: null
  max_epochs: 30
  eval_every: 2000
  save_every: 2000

optimizer:
  warmup_steps: 8000
  factor: 1.0
