"""A model behind LibreTranslate's HTTP interface, with a page to try it."""
