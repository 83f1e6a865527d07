_target_: mtgraph.graphs.recall
matches: 2 # the most pairs that a sentence retrieves, from its document and from a memory
threshold: 0.15 # the least similarity of a memory's pair, from 0 to 1
before: 1 # the pairs just before it that it always reads
max_distance: 128
