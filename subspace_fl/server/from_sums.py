"""A round's result when the server has only sums: the method's rule on the clients' mean."""

import math
from collections.abc import Mapping

import torch

from subspace_fl.common.errors import UserError
from subspace_fl.config.run_config import Config
from subspace_fl.model.adapter import Adapter, parts, rank_of
from subspace_fl.privacy import sums
from subspace_fl.server import diagnostics
from subspace_fl.server.method import Method
from subspace_fl.server.steps import Outcome, aggregate


def is_wanted(config: Config, *, simulated: bool) -> bool:
    """A private simulation is to show what a deployment would get."""
    wanted = config.rules.secure_sum
    return (config.privacy.is_on or not simulated) if wanted == "auto" else wanted


def check_method(method: Method) -> None:
    if not method.from_sums:
        raise UserError(
            f"{type(method).__name__} needs each client's own update, and with secure-sum the "
            "server has only their sum. Choose another strategy, or set secure-sum=false, which "
            "each node's operator must allow."
        )


def longest_movements(
    start: Adapter, carried: Mapping[str, Adapter], max_ratio: float
) -> tuple[float, float]:
    """How far factors and head may move: some times their longest typical movement so far."""
    if known := carried.get("typical"):
        factors, head = known["movement"].expand(2).tolist()  # an older run has one for both
    else:
        factors, head = sums.norm(parts(start)[0]), sums.norm(start)  # a new head may be zero
    return max_ratio * factors, max_ratio * head


def combine(
    method: Method,
    start: Adapter,
    carried: Mapping[str, Adapter],
    server_round: int,
    values: Mapping[str, float],
    movement: Adapter,
    lora_alpha: float,
) -> Outcome:
    mean = start | {name: start[name] + change for name, change in movement.items()}
    after, memory = aggregate(method, [mean], [1.0], start, server_round, carried.get("method", {}))
    weight = values["weight"]
    gained, size = sums.squared_sizes(mean, start, lora_alpha / rank_of(start))
    own_terms = values["weighted_drift"] / weight**2
    metrics: dict[str, float | None] = dict.fromkeys(diagnostics.KEYS) | {
        "basis_overlap": _ratio(values["overlap"], values["has_overlap"]),
        "cancellation_ratio": _ratio(math.sqrt(size) * weight, values["size"]),
        "update_cancellation_ratio": _ratio(math.sqrt(gained) * weight, values["step"]),
        "update_own_terms": own_terms,
        "update_cross_terms": gained - own_terms,
        "client_drift": values["drift"] / weight,
        "penalty_gradient_share": _ratio(values["share"], values["has_share"]),
        "train_loss": values["train_loss"] / weight,
        "examples": round(values["examples"]),
        "bounded": round(values["bounded"]),
    }
    squares = torch.tensor([values["factors²"], values["head²"]], dtype=torch.float64)
    typical = (squares / weight).sqrt()
    typical = typical.maximum(carried.get("typical", {}).get("movement", typical))
    return Outcome(after, {"method": memory, "typical": {"movement": typical}}, None, metrics)


def _ratio(top: float, bottom: float) -> float | None:
    return top / bottom if bottom > 0 else None
