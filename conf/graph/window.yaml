_target_: mtgraph.graphs.window
size: 8 # tokens read on each side
max_distance: 16
