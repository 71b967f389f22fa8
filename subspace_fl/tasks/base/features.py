"""What a classifier's output layer sees."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from subspace_fl.model.forward import Example

if TYPE_CHECKING:
    from subspace_fl.model.lora import LoraModel

MEAN_SHARE = 0.3  # of the spread: what is left of the mean, through which class priors are learnt
LEAST_SPREAD = 0.15  # of the features' size, so that nearly equal rows cannot cause a huge step
# Where no row may be looked at, these show what a model's features have in common.
PLAIN_TEXTS = (
    "Could you tell me when the office opens?",
    "The parcel arrived late, and one of the cups was broken.",
    "What a wonderful evening we had!",
    "The patient reports a mild headache since Tuesday.",
    "Shares fell by three percent after the announcement.",
    "play some quiet music",
    "Either party may end this agreement in writing.",
    "I cannot log in to my account.",
    "The home team scored twice in the second half.",
    "Stir the sauce until it thickens.",
    "thanks, that helped a lot",
    "Why is the river so low this year?",
)


class Standardiser:
    """A linear map that makes features like these nearly centred, with a spread of length 1."""

    def __init__(self, mean: Tensor, variance: Tensor) -> None:
        """`variance` is summed over the features."""
        size = (mean.square().sum() + variance).sqrt()
        self._spread = variance.sqrt().maximum(LEAST_SPREAD * size)
        self._direction = torch.nn.functional.normalize(mean, dim=0)
        self._removed = (1 - MEAN_SHARE * self._spread / mean.norm()).clamp(min=0)

    @classmethod
    def of(cls, features: Tensor) -> "Standardiser":
        return cls(features.mean(0), features.var(0, correction=0).sum())

    def __call__(self, rows: Tensor) -> Tensor:
        along = self._removed * (rows @ self._direction)
        return (rows - along[..., None] * self._direction) / self._spread


@contextmanager
def in_place_of_logits(model: "LoraModel") -> Iterator[None]:
    """With an identity for an output layer, each family's own pooling picks the features."""
    weight = model.head[model.output_name]
    layer = next(linear for linear in model.adapter_linears if linear.weight is weight)
    model.module.eval()
    with torch.no_grad(), layer.register_forward_hook(lambda _, x, __: x[0].contiguous()):
        yield


def output_features(model: "LoraModel", examples: Sequence[Example]) -> Tensor:
    """What the output layer sees of each sequence, with the adapter that is loaded."""
    with in_place_of_logits(model):
        groups = list(model.forward.passes(examples))
        found = [model.forward.head_logits([examples[i] for i in group]) for group in groups]
    owners = [i for group in groups for i in group for _ in examples[i].ids]
    by_sequence = torch.cat(found).view(len(owners), -1)  # a head for choices flattens them
    return by_sequence[np.argsort(owners, kind="stable")]


def in_place_of_bias(features: Tensor, shifts: Tensor) -> Tensor:
    """Weights that add about these shifts, through what the rows' features have in common."""
    mean = features.mean(0)
    return torch.outer(shifts.to(mean), mean / mean.square().sum())
