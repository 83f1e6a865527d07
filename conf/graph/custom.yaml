# Your own function, as in graph._target_=my_module.my_graph. See docs/own-graph.md.
_target_: null
