"""Hugging Face models: sharding them, and reading their checkpoints."""
