_target_: mtgraph.graphs.bpt
k: 4 # nodes read on each side, at each level
clip: 2 # higher levels share this one's edge types
