# Later entries win: a dataset brings its model and schedule, and an experiment may change anything.
defaults:
  - schema
  - model: base
  - graph: bpt
  - loss: null
  - optimizer: noam
  - trainer: default
  - dataset: toy
  - cluster: local
  - experiment: null
  - _self_
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

cache_dir: ${oc.env:MTGRAPH_CACHE,${oc.env:XDG_CACHE_HOME,'~/.cache'}/mtgraph}

hydra:
  # The run folder's config.yaml is the record, and a refused command must not overwrite it.
  output_subdir: null
  job:
    name: mtgraph
    chdir: false
  help:
    template: |
      Machine translation with graph Transformers.

        mtgraph [KEY=VALUE...]          train, then translate and score the test set; -m sweeps
        mtgraph prepare [KEY=VALUE...]  download and encode only
        mtgraph translate RUN           translate a file or standard input
        mtgraph prefer RUN              make preferences from a model's samples
        mtgraph serve RUN               translate over HTTP, with a page to try it
        mtgraph evaluate RUN            score a test set or a contrastive set
        mtgraph compare RUN...          make a table of runs and sweeps
        mtgraph inspect RUN             show a model's parameters, scores and config
        mtgraph average RUN             average the last checkpoints
        mtgraph import NAME             make a model folder from a Hugging Face model
        mtgraph export RUN              write a model for transformers or CTranslate2
        mtgraph graph                   draw a topology
        mtgraph doctor                  check this installation

      Each command has its own --help. `mtgraph --cfg job` prints every key with its value.

      Examples:

        mtgraph dataset=multi30k trainer.max_minutes=30 run_dir=runs/first
        mtgraph dataset=multi30k init_from=hf:google-t5/t5-small
        mtgraph -m graph=dense,bpt seed=1,2 run_dir=runs/graphs

      Groups, as in `mtgraph dataset=multi30k graph=dense model.dropout=0.3`:

      $APP_CONFIG_GROUPS
