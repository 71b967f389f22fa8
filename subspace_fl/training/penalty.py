"""The penalty that holds a client near the adapter that it started from."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from subspace_fl.lowrank import Factors, difference, squared_norm
from subspace_fl.objective import Objective


class Penalty:
    """An `Objective`'s penalty for a PEFT LoRA model. The reference is the model as it is now.

    Make one after loading the global adapter, and add `penalty()` to the loss of each step.
    """

    def __init__(self, model: nn.Module, objective: Objective) -> None:
        if objective.mu_share:
            raise ValueError("mu_share depends on the task's gradient, so it is no term of a loss.")
        self.objective = objective
        by_shape = defaultdict(list)
        for pair, scale in _lora_layers(model):
            by_shape[pair.b.shape, pair.a.shape, pair.a.device, scale].append(pair)
        if not by_shape:
            raise ValueError("The model has no active LoRA layer. Pass a PEFT LoRA model.")
        self._layer_count = sum(map(len, by_shape.values()))
        with torch.no_grad():
            self._groups = [(pairs, _stack(pairs), key[-1]) for key, pairs in by_shape.items()]

    def __call__(self) -> Tensor:
        objective = self.objective
        total = torch.zeros(())
        for pairs, reference, scale in self._groups:
            pair = _stack(pairs)
            terms = []
            if objective.mu:
                # Under the caller's autocast, 16-bit Gram matrices would lose the distance.
                with torch.autocast(pair.a.device.type, enabled=False):
                    terms.append(
                        objective.mu * scale**2 * squared_norm(difference(pair, reference))
                    )
            if objective.a_pull:
                terms.append(objective.a_pull * (pair.a - reference.a).square().sum())
            if objective.b_pull:
                terms.append(objective.b_pull * (pair.b - reference.b).square().sum())
            if objective.decay:
                terms.append(objective.decay * (pair.a.square().sum() + pair.b.square().sum()))
            total = total + sum(terms)
        return total / (2 * self._layer_count)


def penalty_gradient(
    objective: Objective, pair: Factors, reference: Factors, scale: float
) -> Factors:
    """The gradient of `Penalty`, before the mean over layers, in a third of autograd's time."""
    b, a = pair
    delta_b, delta_a = b - reference.b, a - reference.a
    of_b = torch.add(objective.b_pull * delta_b, b, alpha=objective.decay)
    of_a = torch.add(objective.a_pull * delta_a, a, alpha=objective.decay)
    if weight := objective.mu * scale**2:
        # With D = δB·A + B_g·δA, as in `difference`, the gradients are D·Aᵀ and Bᵀ·D.
        of_b.baddbmm_(delta_b, a @ a.mT, alpha=weight)
        of_b.baddbmm_(reference.b, delta_a @ a.mT, alpha=weight)
        of_a.baddbmm_(b.mT @ delta_b, a, alpha=weight)
        of_a.baddbmm_(b.mT @ reference.b, delta_a, alpha=weight)
    return Factors(of_b, of_a)


def _stack(pairs: list[Factors]) -> Factors:
    return Factors(*(torch.stack(parts).float() for parts in zip(*pairs, strict=True)))


def _lora_layers(model: nn.Module) -> Iterator[tuple[Factors, float]]:
    module: Any
    for module in model.modules():
        if hasattr(module, "lora_A"):
            for name in module.active_adapters:
                if name in module.lora_A:
                    pair = Factors(module.lora_B[name].weight, module.lora_A[name].weight)
                    yield pair, module.scaling[name]
