"""From a corpus's files to token ids on disk, and the order in which they are trained on."""
