# It needs the source's trees: a CoNLL-U file, or dataset.parser. See docs/annotations.md.
_target_: mtgraph.graphs.dependency
window: 4 # tokens read on each side, besides the arcs
decoder_window: 32 # the decoder has no tree
labels: [] # further labels that get edge types of their own
local: true # false leaves out both windows
