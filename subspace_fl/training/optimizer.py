"""AdamW on an adapter whose layers of one shape are stacked, so that a step is a few calls."""

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn.utils import clip_grad_norm_, get_total_norm

from subspace_fl.adapter import Adapter, is_trained, layer_groups, role, stack, unstack
from subspace_fl.lowrank import Factors
from subspace_fl.objective import Objective
from subspace_fl.training.model import LoraModel
from subspace_fl.training.penalty import penalty_gradient


class AdapterOptimizer:
    """Minimises the task's loss plus the objective's penalty, from the adapter that is loaded."""

    def __init__(
        self, model: LoraModel, objective: Objective, rate: float, head_rate: float
    ) -> None:
        self._objective = objective
        self._scale = model.lora_layers[0].scaling["default"]
        self._layer_count = len(model.lora_layers)
        self._parameters = parameters = model.parameters
        for name, parameter in parameters.items():
            parameter.requires_grad_(is_trained(name, objective.trained_factors))

        self._groups: list[tuple[Factors, Factors]] = []  # each stack, and its reference
        for layers in layer_groups(parameters):
            with torch.no_grad():
                pair, reference = stack(parameters, layers), stack(parameters, layers)
            gradients = Factors(*map(torch.zeros_like, pair))
            pair.b.grad, pair.a.grad = gradients
            # The layers' parameters become views, so that the backward pass fills the stacks.
            for name, view in unstack(pair, layers).items():
                parameters[name].data = view
            for name, view in unstack(gradients, layers).items():
                parameters[name].grad = view
            self._groups.append((pair, reference))
        self._factors = [factor for pair, _ in self._groups for factor in self._trained(pair)]
        self._head = [tensor for name, tensor in parameters.items() if role(name) == "head"]
        self._adamw = torch.optim.AdamW(
            [{"params": self._factors, "lr": rate}, {"params": self._head, "lr": head_rate}],
            weight_decay=0.0,
            fused=True,
        )

    def step(self, max_grad_norm: float) -> None:
        """Add the penalty's gradient to the task's, clip the sum, and move."""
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
        if max_grad_norm:
            clip_grad_norm_(self._factors + self._head, max_grad_norm, foreach=True)
        self._adamw.step()
        self._adamw.zero_grad(set_to_none=False)

    def mu_gradient_share(self) -> float | None:
        """The μ term's gradient norm over the task's, on the factors. Call it before `step`."""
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

    def trained_tensors(self) -> Adapter:
        return {
            name: parameter.detach().cpu()
            for name, parameter in self._parameters.items()
            if parameter.requires_grad
        }

    def _trained(self, pair: Factors) -> list[Tensor]:
        return [getattr(pair, factor) for factor in self._objective.trained_factors]

    def _task_gradients(self) -> list[Tensor]:
        return [factor.grad for factor in self._factors if factor.grad is not None]

    def _penalty_gradients(self, objective: Objective) -> Iterator[Tensor]:
        for pair, reference in self._groups:
            yield from self._trained(penalty_gradient(objective, pair, reference, self._scale))
