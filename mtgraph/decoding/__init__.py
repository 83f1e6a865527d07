"""The engine: from token ids to token ids, with one search and one cache."""
