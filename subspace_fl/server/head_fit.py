"""Before round 1, the output layer is fitted to the frozen model's features of all clients' rows.

Its summed gradient does not depend on how the rows are split, so no skew can hurt the fit.
"""

import time
from collections import Counter
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from scipy.optimize import minimize
from torch import Tensor

from subspace_fl.common.console import log
from subspace_fl.config.keys import Rules
from subspace_fl.model.adapter import Adapter, role
from subspace_fl.runs.checkpoint import State
from subspace_fl.server import steps
from subspace_fl.tasks.base.features import Standardiser
from subspace_fl.transport.clients import Clients
from subspace_fl.transport.messages import FEATURE_MEAN, Request, Summing

SUMS = 20  # L-BFGS ends with the first step that takes it past these
LEAST_GAIN = 1e-5  # or with one that lowers the loss by less
FIRST_STEP = 10.0  # its length for each output, in standardised weights


class LostError(Exception):
    """A sum did not come about, or not over the same clients as those before it."""

    def __init__(self, failures: dict[str, str]) -> None:
        super().__init__(failures)
        self.failures = failures


@dataclass
class HeadFit:
    output: str  # the weight's name
    decay: float
    rules: Rules
    clients: Clients
    masked: bool
    _asked: list[int] = field(init=False)
    _left_out: dict[str, str] = field(init=False)
    _traffic: Counter[str] = field(default_factory=Counter)

    def attempt(self, state: State, asked: list[int], attempt: int) -> State:
        """Minimises the mean loss plus decay / (2·count) times the squared change."""
        began, start = time.monotonic(), state.adapter[self.output]
        head = {name: tensor for name, tensor in state.adapter.items() if role(name) == "head"}
        summing = Summing(attempt=attempt, by_rows=self.rules.weighting == "rows")
        self._asked, self._left_out = asked, {}
        at_start = values, means = self._add_up(
            Request(0, 0, summing=summing, fit=head), first=True
        )
        mean = means[FEATURE_MEAN][0].double()
        variance = (values["square"] / values["weight"] - mean.square().sum()).clamp(min=0)
        standardise, unit = Standardiser(mean, variance), FIRST_STEP * len(start) ** 0.5
        decay = self.decay * unit**2 / values["features"]

        def weight_at(point: np.ndarray) -> Tensor:
            return (start + unit * standardise(torch.tensor(point).view(start.shape))).float()

        def loss_and_gradient(point: np.ndarray) -> tuple[float, np.ndarray]:
            request = Request(0, 0, summing=summing, fit=head | {self.output: weight_at(point)})
            values, means = self._add_up(request, first=False) if point.any() else at_start
            loss = values["train_loss"] / values["weight"] + decay / 2 * point.dot(point)
            gradient = unit * standardise(means[self.output].double())
            return loss, gradient.flatten().numpy() + decay * point

        origin = np.zeros(start.numel())
        limits = {"maxfun": SUMS - 1, "maxcor": SUMS, "ftol": LEAST_GAIN}
        found = minimize(loss_and_gradient, origin, jac=True, method="L-BFGS-B", options=limits)
        examples, sums = round(values["examples"]), self._traffic.pop("sums")
        log.info("%-10s fitted to %s frozen examples, in %d sums", "head", f"{examples:,}", sums)
        names = [self.clients.names[client] for client in self._asked]
        metrics = {"examples": examples, "clients": names, "dropped": self._left_out}
        return replace(
            state,
            adapter=state.adapter | {self.output: weight_at(found.x)},
            metrics=state.metrics | metrics | self._traffic,
            seconds=time.monotonic() - began,
        )

    def _add_up(self, request: Request, *, first: bool) -> tuple[dict[str, float], Adapter]:
        """Those that answer the first time must go on answering, or the loss would be another."""
        assert request.fit is not None
        layout, asked = request.fit_layout(self.output), self._asked
        add_up = self.clients.add_up if self.masked else self.clients.add_up_unmasked
        total = add_up(request, asked, layout.size).checked()
        count = len(total.clients)
        enough = steps.are_enough(count, len(asked), self.rules) if first else count == len(asked)
        if total.vector is None or not enough:
            raise LostError(total.failures)
        self._asked = [client for client in asked if self.clients.names[client] in total.clients]
        self._left_out |= total.failures
        down = len(asked) * sum(tensor.nbytes for tensor in request.fit.values())
        self._traffic.update(sums=1, bytes_down=down, bytes_up=count * total.vector.nbytes)
        return layout.decode(total.vector)
