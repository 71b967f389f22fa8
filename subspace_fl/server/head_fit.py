"""The output layer is fitted to all clients' rows: before round 1, and for classes also at the end.

Its summed gradient does not depend on how the rows are split, so no skew can hurt the fit.
"""

import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from scipy.optimize import minimize
from torch import Tensor

from subspace_fl.common.console import log
from subspace_fl.config.keys import Rules
from subspace_fl.model.adapter import Adapter, digest, role
from subspace_fl.runs.checkpoint import State
from subspace_fl.server import steps
from subspace_fl.tasks.base.features import Standardiser
from subspace_fl.tasks.base.fittable import FittableTask
from subspace_fl.transport.clients import Clients
from subspace_fl.transport.messages import FEATURE_MEAN, Request, Summing

SUMS = 20  # L-BFGS ends with the first step that takes it past these
LEAST_GAIN = 1e-5  # or with one that lowers the loss by less
FIRST_STEP = 10.0  # its length for each output, in standardised weights
TRAINED = "trained"  # in a finished run's state: the weight that training would go on with


class LostError(Exception):
    """A sum did not come about, or not over the same clients as those before it."""

    def __init__(self, failures: dict[str, str]) -> None:
        super().__init__(failures)
        self.failures = failures


@dataclass
class HeadFit:
    outputs: Sequence[str]  # the names of the output layer's weight, and of its bias
    task: FittableTask
    rules: Rules
    clients: Clients
    masked: bool
    _asked: list[int] = field(init=False)
    _left_out: dict[str, str] = field(init=False)
    _cost: Counter[str] = field(init=False)

    def before_training(self, state: State, asked: list[int], attempt: int) -> State:
        began, name = time.monotonic(), self.outputs[0]
        head = {key: tensor for key, tensor in state.adapter.items() if role(key) == "head"}
        weight = self._fit(head, 0, asked, attempt)
        softened = {name: self.task.softened(weight)}
        names = [self.clients.names[client] for client in self._asked]
        state = replace(
            state,
            adapter=state.adapter | softened,
            metrics=state.metrics | self._cost | {"clients": names, "dropped": self._left_out},
            seconds=time.monotonic() - began,
        )
        return state if self.rules.num_server_rounds else self._finished(state, weight, {})

    def is_due(self, state: State) -> bool:
        """Whether the last round's state still needs `after_training`."""
        return state.round > 0 and self.task.refits_head and TRAINED not in state.carried

    def after_training(self, state: State, asked: list[int], attempt: int) -> State:
        """Each client has shaped the features for its own classes; this weighs them for all."""
        began = time.monotonic()
        weight = self._fit(state.adapter, state.round, asked, attempt)
        state = replace(
            state,
            metrics=state.metrics | {"dropped": self._left_out},
            seconds=state.seconds + time.monotonic() - began,
        )
        return self._finished(state, weight, dict(self._cost))

    def _finished(self, state: State, weight: Tensor, cost: dict[str, int]) -> State:
        name = self.outputs[0]
        totals = {key: state.metrics[key] + amount for key, amount in cost.items()}
        return replace(
            state,
            adapter=state.adapter | {name: weight},
            carried=state.carried | {TRAINED: {name: state.adapter[name]}},
            metrics=state.metrics | totals | {"last_fit": cost},
        )

    def _fit(self, adapter: Adapter, number: int, asked: list[int], attempt: int) -> Tensor:
        """Minimises the mean loss plus decay / (2·count) times the weight's squared change."""
        self._asked, self._left_out, self._cost = asked, {}, Counter()
        name, start = self.outputs[0], adapter[self.outputs[0]]
        summing = Summing(attempt=attempt, by_rows=self.rules.weighting == "rows")
        below = digest(adapter, without=self.outputs)
        request = Request(0, number, summing=summing, fit=adapter, fit_on=below)
        at_start = values, means = self._add_up(request, first=True)
        mean = means[FEATURE_MEAN][0].double()
        variance = (values["square"] / values["weight"] - mean.square().sum()).clamp(min=0)
        standardise, unit = Standardiser(mean, variance), FIRST_STEP * len(start) ** 0.5
        decay = self.task.head_decay * unit**2 / values["features"]

        def weight_at(point: np.ndarray) -> Tensor:
            return (start + unit * standardise(torch.tensor(point).view(start.shape))).float()

        def loss_and_gradient(point: np.ndarray) -> tuple[float, np.ndarray]:
            output = {key: adapter[key] for key in self.outputs} | {name: weight_at(point)}
            again = replace(request, fit=output)
            values, means = self._add_up(again, first=False) if point.any() else at_start
            loss = values["train_loss"] / values["weight"] + decay / 2 * point.dot(point)
            gradient = unit * standardise(means[name].double())
            return loss, gradient.flatten().numpy() + decay * point

        origin = np.zeros(start.numel())
        limits = {"maxfun": SUMS - 1, "maxcor": SUMS, "ftol": LEAST_GAIN}
        found = minimize(loss_and_gradient, origin, jac=True, method="L-BFGS-B", options=limits)
        self._cost["examples"] = examples = round(values["examples"])
        log.info("%-10s fitted to %s examples, in %d sums", "head", f"{examples:,}", found.nfev)
        return weight_at(found.x)

    def _add_up(self, request: Request, *, first: bool) -> tuple[dict[str, float], Adapter]:
        """Those that answer the first time must go on answering, or the loss would be another."""
        assert request.fit is not None
        layout, asked = request.fit_layout(self.outputs[0]), self._asked
        add_up = self.clients.add_up if self.masked else self.clients.add_up_unmasked
        total = add_up(request, asked, layout.size).checked()
        count = len(total.clients)
        enough = steps.are_enough(count, len(asked), self.rules) if first else count == len(asked)
        if total.vector is None or not enough:
            raise LostError(total.failures)
        self._asked = [client for client in asked if self.clients.names[client] in total.clients]
        self._left_out |= total.failures
        down = len(asked) * sum(tensor.nbytes for tensor in request.fit.values())
        self._cost.update(bytes_down=down, bytes_up=count * total.vector.nbytes)
        return layout.decode(total.vector)


def without_last_fit(state: State) -> State:
    """A finished run that is given more rounds goes on as if it had never stopped."""
    if TRAINED not in state.carried:
        return state
    carried, metrics = dict(state.carried), dict(state.metrics)
    for key, cost in metrics.pop("last_fit").items():
        metrics[key] -= cost
    adapter = state.adapter | carried.pop(TRAINED)
    return replace(state, adapter=adapter, carried=carried, metrics=metrics)
