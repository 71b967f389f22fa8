"""AdamW on the loaded adapter, with the objective's penalty."""

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn.utils import clip_grad_norm_, get_total_norm

from subspace_fl.lowrank import Factors
from subspace_fl.model.adapter import is_trained
from subspace_fl.model.lora import LoraModel
from subspace_fl.model.stacks import gradient_of
from subspace_fl.objective import Objective
from subspace_fl.tasks.base import HeadTrainer
from subspace_fl.training.penalty import penalty_gradient


class AdapterOptimizer:
    """Minimises the task's loss plus the objective's penalty, from the adapter that is loaded."""

    def __init__(
        self,
        model: LoraModel,
        objective: Objective,
        rate: float,
        head_rate: float,
        beta1: float,
        output: HeadTrainer | None,
    ) -> None:
        self._objective = objective
        self._scale = model.lora_layers[0].scaling["default"]
        self._layer_count = len(model.lora_layers)
        for name, parameter in model.parameters.items():
            parameter.requires_grad_(is_trained(name, objective.trained_factors))
        # Each stack, and its reference.
        self._groups = [(pair, Factors(*map(torch.clone, pair))) for pair in model.stacks.pairs]
        self._factors = [factor for pair, _ in self._groups for factor in self._trained(pair)]
        self._head = list(model.head.values())
        self._output = output
        rest = [tensor for tensor in self._head if not (output and tensor is output.weight)]
        self._adamw = torch.optim.AdamW(
            [{"params": self._factors, "lr": rate}, {"params": rest, "lr": head_rate}],
            betas=(beta1, 0.999),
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
        if self._output:
            self._output.step()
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

    def _trained(self, pair: Factors) -> list[Tensor]:
        return [getattr(pair, factor) for factor in self._objective.trained_factors]

    def _task_gradients(self) -> list[Tensor]:
        return list(map(gradient_of, self._factors))

    def _penalty_gradients(self, objective: Objective) -> Iterator[Tensor]:
        for pair, reference in self._groups:
            yield from self._trained(penalty_gradient(objective, pair, reference, self._scale))
