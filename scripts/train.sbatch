#!/bin/bash
# A template for those who prefer sbatch to `cluster=slurm`. Adapt the requests, then:
#
#   sbatch scripts/train.sbatch dataset=wmt model=big run_dir=runs/big
#
#SBATCH --job-name=mtgraph
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=8
#SBATCH --time=04:00:00
# On this warning the run saves, and puts the job back in the queue.
#SBATCH --signal=USR2@120
#SBATCH --requeue
#SBATCH --open-mode=append

# Some releases of srun do not inherit this from sbatch.
export SRUN_CPUS_PER_TASK=${SLURM_CPUS_PER_TASK:-1}
srun --kill-on-bad-exit=1 --unbuffered python -m mtgraph "$@"
