"""The server's part in a private run: its count of what was asked for, and its step."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from subspace_fl.common import files
from subspace_fl.common.console import log
from subspace_fl.experiment import Recipe
from subspace_fl.experiment.privacy import SPARE_SCORINGS
from subspace_fl.model.adapter import Adapter
from subspace_fl.model.lora import LoraModel
from subspace_fl.objective import Objective
from subspace_fl.privacy.accounting import Plan, Spent
from subspace_fl.runs.checkpoint import State
from subspace_fl.server import diagnostics, steps
from subspace_fl.server.method import Method
from subspace_fl.tasks.base import Task
from subspace_fl.tasks.base.tallies import CLEAR
from subspace_fl.training import private
from subspace_fl.transport.messages import Request

NOT_SENT = ("train_loss", "examples", "penalty_gradient_share")


@dataclass
class Account:
    """No node has spent more than this: a try counts whether or not it comes to a sum."""

    plan: Plan
    spent: Spent
    file: Path | None = None

    @classmethod
    def kept_in(cls, file: Path, plan: Plan) -> "Account":
        return cls(plan, Spent(**files.read_json(file)) if file.exists() else Spent(), file)

    @classmethod
    def simulated(cls, plan: Plan, recipe: Recipe, done: int) -> "Account":
        """A resumed simulation draws the same noise again, so only its finished rounds count."""
        by_clients = recipe.rules.evaluation == "federated"
        return cls(plan, Spent(done, by_clients * sum(map(recipe.rules.evaluates, range(done)))))

    def charge(self, request: Request) -> None:
        self.spent = self.spent.plus(request.cost)
        if self.file:
            files.write_json(self.file, self.spent._asdict())

    @property
    def may_train(self) -> bool:
        return self.spent.trainings < self.plan.trainings

    def may_score(self, *, last: bool) -> bool:
        kept_for_the_last = 0 if last else 1 + SPARE_SCORINGS
        return self.plan.scorings - self.spent.scorings > kept_for_the_last


@dataclass
class PrivateRun:
    account: Account
    recipe: Recipe
    model: LoraModel
    failed: Collection[str] = field(default_factory=set)  # the nodes that the last sum lacked

    def fewest(self, names: Collection[str]) -> int:
        """How many of these nodes a sum must have. The more, the less noise each adds."""
        count = len(names)
        hoped = count - max(count // 8, sum(name in self.failed for name in names))
        # With fewer, the masks do not hold against the server and one node.
        return hoped if 2 * hoped > count + 1 else 0

    def gradients(self, objective: Objective) -> list[str]:
        """The tensors whose gradients a sum holds. With local steps it holds movements."""
        one_step = self.account.plan.steps == 1
        return self.recipe.private_tensors(self.model, objective) if one_step else []

    def descend(
        self, method: Method, state: State, gradient: Adapter, share: float
    ) -> steps.Outcome:
        """Take the step that one client with all rows would, and give that to the method's rule.

        `gradient` is the nodes' mean, whose noise is this `share` of the plan's.
        """
        start, schedule = state.start, self.recipe.schedule
        self.model.load(start, self.recipe.lora.lora_alpha)
        deviation = share * self.account.plan.noise
        movement = private.step(self.model, self.recipe.task, gradient, deviation, schedule)
        moved = start | {name: start[name] + change for name, change in movement.items()}
        memory = state.carried.get("method", {})
        after, memory = steps.aggregate(method, [moved], [1.0], start, state.round + 1, memory)
        return steps.Outcome(after, {"method": memory}, None, dict.fromkeys(diagnostics.KEYS))

    def metrics(self) -> dict[str, float | None]:
        return dict.fromkeys(NOT_SENT) | {"epsilon": self.account.plan.cost(self.account.spent)}


def readable_scores(
    total: Mapping[str, float], task: Task, plan: Plan, noises: float
) -> dict[str, Any]:
    """The means of a noisy evaluation, each within its range, unless the noise drowns them."""
    rows = total["rows"]
    deviation = plan.score_noise * private.score_length(task) * math.sqrt(noises)
    if rows < CLEAR * deviation:
        log.warning("Too few rows are held out for scores at this epsilon.")
        return {}
    loss = min(max(total["loss-sum"] / rows, 0), private.MOST_LOSS)
    scores = task.metrics({**total, "count": 1, "loss-sum": loss}, deviation)
    return scores | {"loss_noise": math.hypot(private.MOST_LOSS, loss) * deviation / rows}
