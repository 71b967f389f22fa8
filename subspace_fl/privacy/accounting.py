"""A private run's plan, and what it costs. The accountant is Opacus's PRV (arXiv 2106.02848).

A row is either trained on or scored, so each of the two may cost the whole ε.
"""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import Annotated, Any, NamedTuple

from pydantic import ConfigDict, Field

from subspace_fl.common.errors import UserError
from subspace_fl.privacy.roster import Strict

# These bound the accountant's work, which a server could otherwise make endless.
MOST_RELEASES, MOST_STEPS, MOST_NOISE = 1000, 100, 1e6
LEAST_NOISE = 0.3
Noise = Annotated[float, Field(ge=LEAST_NOISE, le=MOST_NOISE)]
Releases = Annotated[int, Field(ge=1, le=MOST_RELEASES)]


class Spent(NamedTuple):
    """How often a node has answered in a run, retries included."""

    trainings: int = 0
    scorings: int = 0

    def plus(self, more: "Spent") -> "Spent":
        return Spent(self.trainings + more.trainings, self.scorings + more.scorings)


class Plan(Strict):
    """All that decides a run's guarantee. The server makes it, and each node checks it."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    delta: Annotated[float, Field(ge=1e-12, lt=1)]
    trainings: Releases
    steps: Annotated[int, Field(ge=1, le=MOST_STEPS)]  # in a training
    sample_rate: Annotated[float, Field(gt=0, le=1)]  # a unit's chance to be in a step
    noise: Noise  # its standard deviation, over the most that a unit adds
    scorings: Releases
    score_noise: Noise

    @classmethod
    def within(
        cls, epsilon: float, delta: float, most: Spent, steps: int, sample_rate: float
    ) -> "Plan":
        """The plan with the least noise that costs at most `epsilon`."""
        if max(most) > MOST_RELEASES:
            raise UserError(f"A private run has at most {MOST_RELEASES:,} rounds and evaluations.")
        return cls(
            delta=delta,
            trainings=most.trainings,
            steps=steps,
            sample_rate=sample_rate,
            noise=_least_noise(epsilon, delta, sample_rate, most.trainings * steps),
            scorings=most.scorings,
            score_noise=_least_noise(epsilon, delta, 1.0, most.scorings),
        )

    @property
    def epsilon(self) -> float:
        return self.cost(Spent(self.trainings, self.scorings))

    def cost(self, spent: Spent) -> float:
        return max(
            _epsilon(self.noise, self.sample_rate, spent.trainings * self.steps, self.delta),
            _epsilon(self.score_noise, 1.0, spent.scorings, self.delta),
        )


@lru_cache(maxsize=1024)
def _epsilon(noise: float, sample_rate: float, steps: int, delta: float) -> float:
    if not steps:
        return 0.0
    with _accountants() as accountants:
        accountant = accountants.PRVAccountant()
        accountant.history = [(noise, sample_rate, steps)]
        return max(0.0, float(accountant.get_epsilon(delta)))


@lru_cache(maxsize=16)
def _least_noise(epsilon: float, delta: float, sample_rate: float, steps: int) -> float:
    with _accountants() as accountants:
        found = accountants.utils.get_noise_multiplier(
            target_epsilon=epsilon,
            target_delta=delta,
            sample_rate=sample_rate,
            steps=steps,
            accountant="prv",
        )
    return max(found, LEAST_NOISE)


@contextmanager
def _accountants() -> Iterator[Any]:
    handlers = list(logging.root.handlers)
    import opacus.accountants.utils

    logging.root.handlers = handlers  # importing it adds one, which repeats Flower's log
    # It warns of the rough bound that sizes its grid, and of log(0) at a sample rate of 1.
    with warnings.catch_warnings(action="ignore"):
        yield opacus.accountants
