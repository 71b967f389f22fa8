"""How a new output layer trains at a client. docs/methods.md has the reasons."""

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from subspace_fl.model.forward import Scorer
from subspace_fl.model.stacks import gradient_of
from subspace_fl.tasks.base.features import Standardiser

if TYPE_CHECKING:
    from subspace_fl.model.lora import LoraModel

BETAS, EPSILON = (0.9, 0.999), 1e-8  # Adam's


class OutputOptimizer:
    """Adam for the output layer's weight, on standardised features and with one second moment.

    With one for each entry, an absent class's tiny gradient would become a full step away.
    """

    def __init__(self, model: "LoraModel", features: Tensor, scorer: Scorer, rate: float) -> None:
        self.weight: Tensor = model.head[model.output_name]
        self.scorer = scorer
        self._rate = rate
        self._standardise = Standardiser.of(features)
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
