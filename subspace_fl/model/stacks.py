"""Where the factors of one rank live: layers of one shape share a tensor, so a step is few calls.

The tensors stay where they are from round to round, which lets a GPU replay recorded work on them.
"""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from subspace_fl.lowrank import Factors
from subspace_fl.model.adapter import Adapter, layer_groups, stack, unstack


class FactorStacks:
    def __init__(self, like: Adapter, device: torch.device) -> None:
        self._layers = list(layer_groups(like))
        self.pairs: list[Factors] = []
        for layers in self._layers:
            pair = Factors(*(factor.to(device, torch.float32) for factor in stack(like, layers)))
            pair.b.grad, pair.a.grad = map(torch.zeros_like, pair)
            self.pairs.append(pair)

    def bind(self, parameters: Mapping[str, nn.Parameter]) -> None:
        """Make the layers' parameters views, so that the backward pass fills the stacks."""
        for layers, pair in zip(self._layers, self.pairs, strict=True):
            gradients = unstack(Factors(*map(gradient_of, pair)), layers)
            for name, view in unstack(pair, layers).items():
                parameters[name].data, parameters[name].grad = view, gradients[name]

    def write(self, adapter: Adapter) -> None:
        for layers, pair in zip(self._layers, self.pairs, strict=True):
            for own, given in zip(pair, stack(adapter, layers), strict=True):
                own.copy_(given)
                gradient_of(own).zero_()

    def read(self) -> Adapter:
        adapter: Adapter = {}
        for layers, pair in zip(self._layers, self.pairs, strict=True):
            adapter |= unstack(Factors(*(part.to("cpu", copy=True) for part in pair)), layers)
        return adapter


def gradient_of(tensor: Tensor) -> Tensor:
    assert tensor.grad is not None
    return tensor.grad
