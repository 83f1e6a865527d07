"""Text in, text out: lines, sentences, glossaries and alignments, above the engine."""
