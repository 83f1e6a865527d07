# For the generated corpora.
encoder_layers: 2
decoder_layers: 2
dim: 64
ff_dim: 128
heads: 4
dropout: 0.0
