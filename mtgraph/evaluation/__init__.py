"""Scores: sacreBLEU's metrics, and contrastive tests."""
