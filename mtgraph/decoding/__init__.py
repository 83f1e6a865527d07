"""Search: the incremental decoder, beam search, sampling and the Translator."""
