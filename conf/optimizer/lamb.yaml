# For very large batches (You et al. 2020).
name: lamb
peak_rate: 0.01
decay_power: 1.0
beta2: 0.999
epsilon: 1.0e-6
weight_decay: 0.01
