# Train here, or in the processes that torchrun or srun started.
name: local
