"""AdamW on the loaded adapter, with the objective's penalty."""

import torch
from torch.nn.utils import clip_grad_norm_

from subspace_fl.model.adapter import is_trained
from subspace_fl.model.lora import LoraModel
from subspace_fl.objective import Objective
from subspace_fl.tasks.base import HeadTrainer
from subspace_fl.training.stack_penalty import StackPenalty

EPSILON = 1e-8  # AdamW's own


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
        faint_gradient: float = 0.0,
    ) -> None:
        """Adam takes full steps however small the loss, unless the gradient is faint."""
        model.train_only([n for n in model.parameters if is_trained(n, objective.trained_factors)])
        self.penalty = StackPenalty(model, objective)
        self._factors = self.penalty.factors
        self._head = list(model.head.values())
        self._output = output
        rest = [tensor for tensor in self._head if not (output and tensor is output.weight)]
        entries = sum(factor.numel() for factor in self._factors)
        self._adamw = torch.optim.AdamW(
            [{"params": self._factors, "lr": rate}, {"params": rest, "lr": head_rate}],
            betas=(beta1, 0.999),
            eps=faint_gradient / entries**0.5 or EPSILON,
            weight_decay=0.0,
            fused=True,
        )

    def step(self, max_grad_norm: float) -> None:
        """Add the penalty's gradient to the task's, clip the sum, and move."""
        self.penalty.add_to_gradients()
        if max_grad_norm:
            clip_grad_norm_(self._factors + self._head, max_grad_norm, foreach=True)
        if self._output:
            self._output.step()
        self._adamw.step()
        self._adamw.zero_grad(set_to_none=False)
