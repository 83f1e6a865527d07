# The usual IWSLT14 model.
ff_dim: 1024
heads: 4
dropout: 0.3
