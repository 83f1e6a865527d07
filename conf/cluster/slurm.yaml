# Submit each job to SLURM.
name: slurm
