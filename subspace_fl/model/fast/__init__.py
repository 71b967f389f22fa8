"""Faster ways to compute what Transformers and PEFT compute, on their own model classes."""

from typing import Any

from subspace_fl.model import hardware
from subspace_fl.model.fast import dropout, linear, packing


def accelerate(model: Any, *, mean_pooling: bool) -> tuple[bool, str]:
    """Switch on what suits the model. Returns whether it takes packed rows, and a log phrase."""
    linear.fuse_lora_layers(model)
    if model.device.type == "cpu":
        hardware.tune_cpu_memory()
        dropout.replace_dropout(model)
    else:
        hardware.avoid_cudnn_attention()
    if not packing.supports(model):
        return False, f"padded batches (no packed path for this {model.config.model_type} model)"
    packing.install(model, mean_pooling=mean_pooling)
    return True, "packed batches"
