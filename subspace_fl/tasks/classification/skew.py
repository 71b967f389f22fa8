"""A classifier whose clients each see only some of the classes. docs/methods.md has the reasons.

Nothing here is sent: a client's reply holds its trained weights, as it does without this.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from subspace_fl.model.adapter import Adapter
from subspace_fl.model.forward import Example, Forward, Scorer
from subspace_fl.model.hardware import to_device
from subspace_fl.model.stacks import gradient_of
from subspace_fl.tasks.classification.features import Standardiser, output_features

if TYPE_CHECKING:
    from subspace_fl.model.lora import LoraModel

NAME_LOGIT = 30.0  # for a cosine of 1 between a text's features and a label name's
SAMPLE_ROWS = 32  # from which a client estimates its features' mean and spread
BETAS, EPSILON = (0.9, 0.999), 1e-8  # Adam's


def start_from_names(model: "LoraModel", names: Sequence[Example]) -> Adapter:
    """An output layer that scores a text by how near it is to each label's name.

    Names that the model cannot tell apart give weights near zero.
    """
    features = output_features(model, names).cpu()  # (classes, width)
    direction = torch.nn.functional.normalize(features.mean(0), dim=0)
    differences = features - torch.outer(features @ direction, direction)
    return {model.output_name: NAME_LOGIT * differences / features.square().sum(1).mean()}


@dataclass(frozen=True)
class Discounted:
    """The model, with less weight in the softmax on classes that the client has hardly any rows of.

    Adding the whole log prior instead would hide real imbalance from the global model.
    """

    forward: Forward
    counts: np.ndarray  # the client's rows of each class

    @cached_property
    def _offsets(self) -> Tensor:
        weights = np.minimum(0.1 + 0.3 * self.counts, 1)
        return to_device(np.log(weights, dtype=np.float32), self.forward.device)

    def head_logits(self, examples: Sequence[Example]) -> Tensor:
        return self.forward.head_logits(examples) + self._offsets

    def marked_log_probs(self, examples: Sequence[Example]) -> Tensor:
        return self.forward.marked_log_probs(examples)


class OutputOptimizer:
    """Adam for the output layer's weight, on standardised features and with one second moment.

    With one for each entry, an absent class's tiny gradient would become a full step away.
    """

    def __init__(
        self, model: "LoraModel", first: Iterator[Example], scorer: Scorer, rate: float
    ) -> None:
        self.weight: Tensor = model.head[model.output_name]
        self.scorer = scorer
        self._rate = rate
        self._standardise = Standardiser(output_features(model, list(islice(first, SAMPLE_ROWS))))
        self._first, self._second = torch.zeros_like(self.weight), self.weight.new_zeros(())
        self._steps = 0

    @torch.no_grad()
    def step(self) -> None:
        self._steps += 1
        gradient = self._standardise(gradient_of(self.weight))
        gradient_of(self.weight).zero_()
        self._first.lerp_(gradient, 1 - BETAS[0])
        self._second.lerp_(gradient.square().mean(), 1 - BETAS[1])
        size = (self._second / (1 - BETAS[1] ** self._steps)).sqrt() + EPSILON
        rate = self._rate / (1 - BETAS[0] ** self._steps)
        self.weight.sub_(self._standardise(self._first / size), alpha=rate)
