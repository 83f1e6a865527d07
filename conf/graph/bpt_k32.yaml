_target_: mtgraph.graphs.bpt
k: 32 # a sentence and most of the one before it are read token by token
clip: 2
