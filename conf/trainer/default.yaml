# The defaults are in mtgraph/config/training.py. A dataset brings its own batch and limits.
{}
