_target_: mtgraph.graphs.strided
size: 8 # tokens read on each side
stride: 8 # and every stride-th beyond them
max_distance: 16
