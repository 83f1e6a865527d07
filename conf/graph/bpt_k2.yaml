# So that one sweep can hold several densities beside graphs that have no k.
defaults: [bpt, _self_]
k: 2
