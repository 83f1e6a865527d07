"""Generated corpora, which need no download."""
