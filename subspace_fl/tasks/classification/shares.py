"""Telling a classifier how common each class is at one site. docs/methods.md has the reasons."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from subspace_fl.model.forward import Example
from subspace_fl.tasks.base.features import in_place_of_bias, output_features

if TYPE_CHECKING:
    from subspace_fl.model.lora import LoraModel

SAMPLE_ROWS = 2048
TEMPERATURE = 1.5  # the shared model has trained on these rows, and is too sure of them
SPARE_ROWS = 0.003  # added to each class, so that an absent one stays possible
ITERATIONS = 30


@torch.no_grad()
def adopt(model: "LoraModel", sample: Sequence[Example], counts: np.ndarray) -> None:
    """Shift the loaded head's logits, until it expects each class as often as `counts` has it."""
    features = output_features(model, sample)
    weight, *biases = (model.head[name] for name in model.output_names)
    logits = torch.nn.functional.linear(features, weight, *biases)
    shift = offsets(logits / TEMPERATURE, torch.tensor(counts * len(sample) / counts.sum()))
    if biases:
        biases[0].add_(shift)
    else:
        weight.add_(in_place_of_bias(features, shift))


def offsets(logits: Tensor, counts: Tensor) -> Tensor:
    """By iterative scaling. Log counts alone would add a prior that the model has already."""
    counts = counts.to(logits)
    weights = torch.ones_like(counts)
    for _ in range(ITERATIONS):
        expected = (logits + weights.log()).softmax(1).sum(0)
        weights = (counts + SPARE_ROWS) / (expected / weights + SPARE_ROWS)
    return weights.log()
