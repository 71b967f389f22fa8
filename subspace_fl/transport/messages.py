"""What a server and a client say to each other, as plain values."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import Field

from subspace_fl.objective import Objective
from subspace_fl.privacy.accounting import Plan, Spent

if TYPE_CHECKING:  # most steps of a masked sum need no model library
    import numpy as np

    from subspace_fl.model.adapter import Adapter
    from subspace_fl.privacy.sums import Layout

SCORE_SUMS = ("rows", "count", "loss-sum")  # and the task's tallies
# Of a head's fit. The last two are times the weight; "square" is the features' mean squared length.
FIT_VALUES = ("weight", "examples", "features", "train_loss", "square")
FEATURE_MEAN = "feature-mean"


@dataclass(frozen=True)
class Briefing:
    """The run that a request belongs to. Clients keep nothing that it does not give again."""

    run_id: Annotated[str, Field(pattern=r"^[0-9a-f]{32}$")]  # a node names a folder by it
    config: dict[str, str | bool | int | float]
    format: int  # of the run's folder
    base_model: bytes  # its fingerprint
    code: str  # a digest of the server's, for a simulation's workers
    plan: Plan | None = None  # of a private run


@dataclass(frozen=True)
class Summing:
    """Asks for a reply that means something only in a sum with the other clients'."""

    attempt: int = 0
    by_rows: bool = True
    singular_values_in: Literal["", "a", "b"] = ""  # for a client that cuts the adapter's rank
    longest_movements: tuple[float, float] = (0.0, 0.0)  # of the factors and the head; 0 is any
    fewest: Annotated[int, Field(ge=0, lt=2**16)] = 0  # nodes that share a private run's noise


@dataclass(frozen=True)
class Request:
    client: int
    round: int
    train: "Adapter | None" = None  # the adapter to start from
    objective: Objective = field(default_factory=Objective)
    evaluate: "Adapter | None" = None
    last: bool = False  # `evaluate` is the run's result
    summing: Summing | None = None
    reference: "Adapter | None" = None  # what a loss compares with, if not the base model
    fit: "Adapter | None" = None  # the output layer to find a gradient for; at first, with the rest
    fit_on: str = ""  # a digest of that rest, by which a client finds its features again

    @property
    def cost(self) -> Spent:
        return Spent(int(self.train is not None), int(self.evaluate is not None))

    def layout(self, tallies: Sequence[str], gradients: Sequence[str] = ()) -> "Layout":
        """Where each number stands in the vector of a reply that is summed.

        With `gradients`, it holds those tensors' gradients in place of a movement.
        """
        from subspace_fl.model.adapter import is_trained
        from subspace_fl.privacy.sums import TRAINING_VALUES, Layout

        start, factors = self.train or {}, self.objective.trained_factors
        names = gradients or [name for name in start if is_trained(name, factors)]
        values = [*(["weight"] if gradients else TRAINING_VALUES)] if start else []
        values += [*SCORE_SUMS, *tallies] if self.evaluate else []
        return Layout(values, {name: start[name].shape for name in sorted(names) if start})

    def fit_layout(self, output: str) -> "Layout":
        """The same with `fit`, where the output layer's weight has this name."""
        from subspace_fl.privacy.sums import Layout

        assert self.fit is not None
        weight = self.fit[output]
        return Layout(FIT_VALUES, {output: weight.shape, FEATURE_MEAN: weight[:1].shape})


@dataclass(frozen=True)
class Reply:
    trained: "Adapter" = field(default_factory=dict)  # without the tensors that stayed frozen
    metrics: dict[str, float] = field(default_factory=dict)  # of the training
    sums: dict[str, float] = field(default_factory=dict)  # of the evaluation
    failure: str = ""
    vector: Any = None  # all three as whole numbers, if asked for; then nothing else is sent


@dataclass(frozen=True)
class Total:
    vector: "np.ndarray | None"  # None if too few clients were left
    clients: list[str]
    failures: dict[str, str]

    def checked(self) -> "Total":
        """Each client adds a 1 in the first place."""
        if self.vector is None or self.vector[0] == len(self.clients):
            return self
        return Total(None, [], {"all": "the masks did not cancel"})


NO_REPLY = Reply(failure="no reply in time")
