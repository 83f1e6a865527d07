_target_: mtgraph.graphs.repeats
window: 16 # tokens read on each side, besides the repeats
decoder_window: 32
common: 0.1 # this share of the vocabulary's words is too frequent to be linked
reach: 2 # mentions read on each side
local: true # false leaves out both windows
