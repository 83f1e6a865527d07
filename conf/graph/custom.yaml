# Your own function, as in graph._target_=my_module.my_graph. See docs/graphs.md.
_target_: null
