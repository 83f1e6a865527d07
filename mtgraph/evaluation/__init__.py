"""Scores: sacreBLEU, contrastive tests, and comparisons of runs."""
