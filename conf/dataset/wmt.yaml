# @package _global_
# WMT14 English-German: 4,508,785 training pairs, newstest2013 and the full newstest2014.
defaults:
  - override /model: base
  - _self_

dataset:
  name: wmt
  languages: [en, de]
  train:
    - training-parallel-europarl-v7.tgz/training/europarl-v7.de-en.{lang}
    - training-parallel-commoncrawl.tgz/commoncrawl.de-en.{lang}
    - training-parallel-nc-v9.tgz/training/news-commentary-v9.de-en.{lang}
  dev: test.tgz/test/newstest2013-src.{lang}.sgm
  test:
    en: test-full.tgz/test-full/newstest2014-deen-src.en.sgm
    de: test-full.tgz/test-full/newstest2014-deen-ref.de.sgm
  urls:
    - https://www.statmt.org/wmt13/training-parallel-europarl-v7.tgz
    - https://www.statmt.org/wmt13/training-parallel-commoncrawl.tgz
    - https://www.statmt.org/wmt14/training-parallel-nc-v9.tgz
    - https://www.statmt.org/wmt13/test.tgz
    - https://www.statmt.org/wmt14/test-full.tgz
  checksums:
    training-parallel-europarl-v7.tgz: 0224c7c710c8a063dfd893b0cc0830202d61f4c75c17eb8e31836103d27d96e7
    training-parallel-commoncrawl.tgz: c7a74e2ea01ac6c920123108627e35278d4ccb5701e15428ffa34de86fa3a9e5
    training-parallel-nc-v9.tgz: cb8953f292298e6877ae433c98912b927cb0766b303f4540512ddd286c748485
    test.tgz: 48eca5d02f637af44e85186847141f67
    test-full.tgz: a8cd784e006feb32ac6f3d9ec7eb389a
  vocab_size: 32000

trainer:
  batch_tokens: 32768 # about the published 1,024 sentences
  micro_batch_tokens: 4096
  max_steps: null
  max_epochs: 40
  eval_every: 2000
  save_every: 2000

optimizer:
  warmup_steps: 4000
  factor: 2.0
