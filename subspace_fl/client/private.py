"""A client's work in a private run. All that it returns has noise in it."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch

from subspace_fl.data.store import Rows
from subspace_fl.experiment import Recipe
from subspace_fl.model.adapter import Adapter, role
from subspace_fl.model.lora import LoraModel
from subspace_fl.model.stacks import gradient_of
from subspace_fl.objective import Objective
from subspace_fl.privacy import noise, sums
from subspace_fl.privacy.accounting import Plan
from subspace_fl.training import private
from subspace_fl.training.stack_penalty import StackPenalty


@dataclass(frozen=True)
class PrivateWork:
    """Each method works on the adapter that is loaded."""

    recipe: Recipe
    model: LoraModel
    plan: Plan
    source: noise.Source
    share: float = 1.0  # of the noise's deviation; its peers in a masked sum add the rest

    def scores(self, rows: Rows, *, last: bool) -> dict[str, float]:
        task = self.recipe.task
        found = private.bounded_scores(self.model, task, rows, rows.units(), last=last)
        found["loss-sum"] /= private.MOST_LOSS
        names = ("rows", "loss-sum", *task.tally_names)
        exact = torch.tensor([found.get(name, 0) for name in names], dtype=torch.float64)
        deviation = self.share * self.plan.score_noise * private.score_length(task)
        noisy = dict(zip(names, noise.add(exact, deviation, self.source).tolist(), strict=True))
        return noisy | {"count": noisy["rows"], "loss-sum": private.MOST_LOSS * noisy["loss-sum"]}

    def gradient(self, rows: Rows, shapes: Mapping[str, torch.Size]) -> Adapter:
        """Of the tensors in `shapes`, padded to those if the loaded adapter's rank is lower."""
        self.model.train_only(shapes)
        return self._noisy_gradient(rows, shapes, self.share)

    def train(self, rows: Rows, objective: Objective) -> None:
        """Local steps. Each sees the one before, so the node adds all of the noise itself."""
        model, schedule = self.model, self.recipe.schedule
        model.train_only(names := self.recipe.private_tensors(model, objective))
        tensors = {name: model.parameters[name] for name in names}
        shapes = {name: tensor.shape for name, tensor in tensors.items()}
        factors = [name for name in names if role(name) != "head"]
        penalty = StackPenalty(model, objective)
        for _ in range(self.plan.steps):
            gradient = self._noisy_gradient(rows, shapes, share=1.0)
            # The penalty stands beside a task's gradient of length 1, as after plain clipping.
            length = sums.norm(gradient)
            for name in factors:
                gradient_of(tensors[name]).copy_(gradient[name] / length)
            penalty.add_to_gradients()
            gradient |= {name: length * gradient_of(tensors[name]).cpu() for name in factors}
            movement = private.step(model, self.recipe.task, gradient, self.plan.noise, schedule)
            for name, change in movement.items():
                tensors[name].data.add_(change.to(model.device))

    def _noisy_gradient(
        self, rows: Rows, shapes: Mapping[str, torch.Size], share: float
    ) -> Adapter:
        units = rows.units()
        drawn = [units[i] for i in noise.sample(len(units), self.plan.sample_rate, self.source)]
        found = private.bounded_gradient(self.model, self.recipe.task, rows, drawn)
        noisy = {}
        for name, (height, width) in shapes.items():
            total = found[name]
            total = torch.nn.functional.pad(
                total, (0, width - total.shape[1], 0, height - len(total))
            )
            noisy[name] = noise.add(total, share * self.plan.noise, self.source)
        return noisy
