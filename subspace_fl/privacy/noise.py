"""Sampling and Gaussian noise, from a source of random bytes."""

import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from subspace_fl.privacy.sums import STEP

Source = Callable[[int], bytes]  # a node's is `secrets.token_bytes`


def sample(count: int, rate: float, source: Source) -> np.ndarray:
    """Each of `count` units by a draw of its own: Poisson sampling, as the accountant assumes."""
    return np.flatnonzero(_uniform(count, source) < rate)


def add(total: Tensor, deviation: float, source: Source) -> Tensor:
    """Both terms are rounded to the masked sum's steps first, so no low bit tells them apart."""
    noise = torch.special.ndtri(torch.from_numpy(_uniform(total.numel(), source)))
    steps = (total.double() / STEP).round() + (noise.view(total.shape) * (deviation / STEP)).round()
    return steps * STEP


def share(fewest: int) -> float:
    """A node's part of the standard deviation, if a sum has `fewest` nodes and one is disloyal."""
    return 1 / math.sqrt(max(1, fewest - 1))


def _uniform(count: int, source: Source) -> np.ndarray:
    """Strictly between 0 and 1."""
    return ((np.frombuffer(source(8 * count), np.uint64) >> 12) + 0.5) * 2.0**-52
