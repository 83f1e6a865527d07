"""The encoder-decoder, its loss, and how it is stored."""
