"""Dropout for the CPU, where drawing a mask takes longer than the layer that it belongs to.

A mask is a window, at a random offset, on one long sequence of independent draws. Entries of a mask
are independent and have the right rate, and a mask costs neither time nor memory.
"""

from functools import lru_cache, partial

import numpy as np
import torch
from torch import Tensor, nn

POOL_SIZE = 2**23
OFFSETS = 2**20


@lru_cache(maxsize=4)
def _pool(rate: float, dtype: torch.dtype) -> Tensor:
    draws = np.random.default_rng(0).random(POOL_SIZE + OFFSETS, dtype=np.float32)
    return torch.from_numpy(draws >= rate).to(dtype).div_(1 - rate)


def mask_like(x: Tensor, rate: float) -> Tensor:
    """0 with probability `rate`, else 1 / (1 − rate). Read-only; follows PyTorch's seed."""
    if x.device.type != "cpu" or x.numel() > POOL_SIZE:
        return nn.functional.dropout(torch.ones_like(x), rate)
    offset = int(torch.randint(OFFSETS, ()))
    return _pool(rate, x.dtype)[offset : offset + x.numel()].view(x.shape)


def _forward(module: nn.Dropout, x: Tensor) -> Tensor:
    return x * mask_like(x, module.p) if module.training and module.p else x


def replace_dropout(model: nn.Module) -> None:
    for module in model.modules():
        if type(module) is nn.Dropout:
            module.forward = partial(_forward, module)  # type: ignore[method-assign]
