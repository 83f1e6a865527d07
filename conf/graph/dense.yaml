_target_: mtgraph.graphs.dense
max_distance: 16 # farther tokens share this distance's edge types
