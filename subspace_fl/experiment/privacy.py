"""What `epsilon` does to a config: other defaults, a plan, and what users are told of it."""

import math
from typing import Any

from subspace_fl.common.console import log
from subspace_fl.common.errors import UserError, listing
from subspace_fl.config.formats import History
from subspace_fl.config.run_config import DEFAULTS, Config
from subspace_fl.data.federated import FederatedData
from subspace_fl.privacy import enough
from subspace_fl.privacy.accounting import Plan, Spent
from subspace_fl.tasks.base import Task

EVAL_EVERY = 10  # each evaluation makes all of them noisier
LOCAL_PACE = 3  # where nodes step by themselves, the server's mean shortens their steps
SPARE_SCORINGS = 2  # so that the last evaluation can be tried again
PRIVATE_KEYS = ("delta", "private-steps", "sample-rate")
PLAIN_KEYS = (
    *("local-epochs", "max-local-examples", "batch-size", "adam-beta1", "max-grad-norm"),
    "weighting",
)


def defaults(config: Config, task: Task, width: int) -> dict[str, Any]:
    """Values for the keys that are "auto", and for two that are not given."""
    usual, keys = task.private, config.as_dict()
    rounds = config.given.get("num-server-rounds", usual.rounds)
    steps = config.privacy.private_steps
    pace = math.sqrt(usual.rounds / max(1, rounds * steps))  # so the noise adds up to the same
    if steps > 1 or config.rules.secure_sum is False:
        pace *= LOCAL_PACE
    automatic = {
        "sample-rate": usual.sample_rate / steps,
        "learning-rate": pace * usual.rate / math.sqrt(width),
        "head-learning-rate": pace * usual.head_rate,
        "server-momentum": usual.momentum,
    }
    found = {key: float(f"{value:.3g}") for key, value in automatic.items() if keys[key] == "auto"}
    eval_every = config.given.get("eval-every", EVAL_EVERY)
    return found | {"num-server-rounds": rounds, "eval-every": eval_every}


def check(config: Config, history: History, *, has_head: bool) -> None:
    if history.legacy:
        raise UserError(f"A run of format {history.format} cannot be private. Start a new one.")
    if config.schedule.learning_rate == 0 and not has_head:
        raise UserError("With learning-rate=0 and no head, a private run would spend ε on nothing.")
    if key := next(filter(config.as_dict().get, ("lora-dropout", "model-dropout")), None):
        raise UserError(
            f"{key} cannot be set in a private run: a row's mask would depend on the other rows."
        )


def make_plan(config: Config) -> Plan:
    rules, privacy = config.rules, config.privacy
    due = sum(map(rules.evaluates, range(rules.num_server_rounds + 1)))
    most = Spent(max(1, rules.num_server_rounds), due + SPARE_SCORINGS)
    epsilon, rate = float(privacy.epsilon), float(privacy.sample_rate)
    return Plan.within(epsilon, privacy.delta, most, privacy.private_steps, rate)


def unused_keys(config: Config) -> tuple[str, ...]:
    return PLAIN_KEYS if config.privacy.is_on else ("epsilon", *PRIVATE_KEYS)


def log_plan(
    plan: Plan | None, config: Config, data: FederatedData | None, *, only_sums: bool
) -> None:
    keys, kind = config.as_dict(), "a private run" if plan else "a run without epsilon"
    unused = PLAIN_KEYS if plan else PRIVATE_KEYS
    if idle := [key for key in unused if keys[key] != DEFAULTS[key]]:
        log.warning("%-10s %s does not use %s", "privacy", kind, listing(idle))
    if not plan:
        if data is None:
            log.warning("%-10s none, which each node's operator must allow", "privacy")
        elif config.privacy.privacy_unit_column:
            log.warning("%-10s none: without epsilon, people are only held out whole", "privacy")
        return
    shared = only_sums and plan.steps == 1
    unit = "person" if config.privacy.privacy_unit_column else "row"
    steps = "one step" if plan.steps == 1 else f"{plan.steps} local steps"
    schedule = config.schedule
    log.info("%-10s ε = %.2f at δ = %g, for each %s", "privacy", plan.epsilon, plan.delta, unit)
    for line in (
        f"{plan.trainings} rounds of {steps}; a step samples each {unit} with a chance of "
        f"{plan.sample_rate:.1%}, and clips its gradient to length 1",
        f"noise of {plan.noise:.2f} times that length, "
        + ("shared between the nodes" if shared else "added by each node"),
        f"learning-rate {schedule.learning_rate:g}, head-learning-rate "
        f"{schedule.head_learning_rate:g}",
    ):
        log.info("%10s %s", "", line)
    if data:
        warn_if_too_few(config, data, plan, sites=1)
    else:
        needed = enough.needed(len(config.reading.labels), plan.epsilon)
        log.info("%10s a useful result needs about %s rows over all sites", "", f"{needed:,}")


def warn_if_too_few(config: Config, data: FederatedData, plan: Plan, sites: int) -> None:
    own, people = len(data.training.units()), bool(config.privacy.privacy_unit_column)
    enough.warn_if_too_few(own, sites, len(data.labels), plan.epsilon, people=people)
