# @package _global_
# Submit each job to SLURM. hydra.launcher has more keys, such as qos, constraint and setup.
defaults:
  - override /hydra/launcher: submitit_slurm
  - _self_

cluster:
  name: slurm

hydra:
  launcher:
    _target_: hydra_plugins.mtgraph.Launcher  # This is mtgraph/cli/hydra/slurm.py.
    nodes: ${cluster.nodes}
    gpus_per_node: ${cluster.gpus_per_node}
    cpus_per_task: ${cluster.cpus_per_task}
    mem_gb: ${cluster.memory_gb}
    timeout_min: ${cluster.minutes}
    partition: ${cluster.partition}
    account: ${cluster.account}
    stderr_to_stdout: true
    additional_parameters:
      requeue: true
