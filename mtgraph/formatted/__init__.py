"""Markdown, HTML, subtitles and wrapped prose, translated into the same format.

A reader cuts the text into tokens, `sentences` gives the model their plain text, and `projection`
puts the markup on the translation. All that lies between sentences is copied.
"""
