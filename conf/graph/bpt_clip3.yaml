# The BP-Transformer paper's setting for documents.
defaults: [bpt, _self_]
clip: 3
