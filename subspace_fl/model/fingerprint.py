"""Telling whether two machines hold the same base model, in whatever number format."""

import hashlib
import json
from typing import Any

import numpy as np
import torch

SAMPLES_PER_TENSOR = 8
BFLOAT16_ROUNDING = 2**-7


def take(backbone: torch.nn.Module, tokenizer: Any) -> bytes:
    """A hash of the vocabulary, then a few values of each weight: NaN for a quantised one."""
    samples = []
    for weight in backbone.parameters():
        if hasattr(weight, "quant_state"):
            samples.append(torch.full((SAMPLES_PER_TENSOR,), torch.nan))
        else:
            spread = torch.arange(SAMPLES_PER_TENSOR) * weight.numel() // SAMPLES_PER_TENSOR
            samples.append(weight.detach().flatten()[spread].float().cpu())
    return vocabulary_digest(tokenizer) + torch.cat(samples).numpy().tobytes()


def vocabulary_digest(tokenizer: Any) -> bytes:
    return hashlib.sha256(json.dumps(tokenizer.get_vocab(), sort_keys=True).encode()).digest()


def match(first: bytes, second: bytes) -> bool:
    if len(first) != len(second) or first[:32] != second[:32]:
        return False
    ours, theirs = (np.frombuffer(whole[32:], np.float32) for whole in (first, second))
    close = np.isclose(ours, theirs, rtol=BFLOAT16_ROUNDING, atol=1e-6)
    return bool((close | np.isnan(ours) | np.isnan(theirs)).all())
