# The shape of Wu et al. (2021), for corpora of some ten thousand pairs.
encoder_layers: 4
decoder_layers: 4
dim: 128
ff_dim: 256
heads: 4
dropout: 0.2
