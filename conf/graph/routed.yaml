_target_: mtgraph.graphs.routed
near: 128 # tokens read in full on each side, beside the own sentence
budget: 768 # far tokens that each head chooses, in spans of 16
router: null # the `_target_` and settings of your own router
max_distance: 16
