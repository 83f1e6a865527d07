# Vaswani et al. (2017).
dim: 1024
ff_dim: 4096
heads: 16
dropout: 0.3
