"""Models from Hugging Face, and models for transformers and CTranslate2."""
