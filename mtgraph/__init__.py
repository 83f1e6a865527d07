"""Machine translation with graph Transformers."""

__version__ = "0.1.0"
