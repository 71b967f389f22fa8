"""An objective's penalty on the loaded adapter, as gradients: no autograd is needed."""

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn.utils import get_total_norm

from subspace_fl.lowrank import Factors
from subspace_fl.model.lora import LoraModel
from subspace_fl.model.stacks import gradient_of
from subspace_fl.objective import Objective
from subspace_fl.training.penalty import penalty_gradient


class StackPenalty:
    """The reference is the adapter as it is now."""

    def __init__(self, model: LoraModel, objective: Objective) -> None:
        self._objective = objective
        self._scale = model.lora_layers[0].scaling["default"]
        self._layer_count = len(model.lora_layers)
        # Each stack, and its reference.
        self._groups = [(pair, Factors(*map(torch.clone, pair))) for pair in model.stacks.pairs]
        self.factors = [factor for pair, _ in self._groups for factor in self._trained(pair)]

    def add_to_gradients(self) -> None:
        """They must hold the task's."""
        objective = self._objective
        if objective.mu_share:
            pulls = list(self._penalty_gradients(Objective(mu=1.0)))
            weight = (
                objective.mu_share * get_total_norm(self._task_gradients()) / get_total_norm(pulls)
            )
            for gradient, pull in zip(self._task_gradients(), pulls, strict=True):
                gradient.addcmul_(pull, weight.nan_to_num(0, 0))  # at the reference nothing pulls
        if objective.mu or objective.a_pull or objective.b_pull or objective.decay:
            for gradient, extra in zip(
                self._task_gradients(), self._penalty_gradients(objective), strict=True
            ):
                gradient.add_(extra, alpha=1 / self._layer_count)

    def mu_gradient_share(self) -> float | None:
        """The μ term's gradient norm over the task's, on the factors. Call it before adding."""
        objective = self._objective
        if objective.mu_share:
            moved = any(pull.any() for pull in self._penalty_gradients(Objective(mu=1.0)))
            return objective.mu_share * moved
        if objective.mu:
            term = Objective(mu=objective.mu)
        elif objective.a_pull:  # FedProx's μ weighs the factors themselves
            term = Objective(a_pull=objective.a_pull, b_pull=objective.b_pull)
        else:
            return None
        share = get_total_norm(self._penalty_gradients(term)) / get_total_norm(
            self._task_gradients()
        )
        return share.item() / self._layer_count if share.isfinite() else None

    def _trained(self, pair: Factors) -> list[Tensor]:
        return [getattr(pair, factor) for factor in self._objective.trained_factors]

    def _task_gradients(self) -> list[Tensor]:
        return list(map(gradient_of, self.factors))

    def _penalty_gradients(self, objective: Objective) -> Iterator[Tensor]:
        for pair, reference in self._groups:
            yield from self._trained(penalty_gradient(objective, pair, reference, self._scale))
