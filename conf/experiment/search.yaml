# @package _global_
# An example search, for `-m`. It needs the `search` extra, and maximises dev BLEU.
defaults:
  - override /hydra/sweeper: optuna

hydra:
  sweeper:
    direction: maximize
    n_trials: 20
    n_jobs: 1
    max_failure_rate: 1.0 # a trial that diverges does not end the search
    sampler:
      seed: 1 # the same trials again, so that a repeated command continues the search
    params:
      optimizer.peak_rate: tag(log, interval(0.001, 0.02))
      model.dropout: interval(0.0, 0.4)
