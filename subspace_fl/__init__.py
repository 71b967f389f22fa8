"""Federated LoRA fine-tuning of language models, as a Flower app."""

__version__ = "0.6.0"
