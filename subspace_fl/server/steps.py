"""The steps of a round, as functions of plain values: sample, ask, and combine the replies."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from subspace_fl.common.errors import UserError
from subspace_fl.common.seeds import stream
from subspace_fl.config.keys import Rules
from subspace_fl.model.adapter import Adapter, is_trained, layer_names, rank_of
from subspace_fl.server import diagnostics
from subspace_fl.server.method import Method, Weights
from subspace_fl.server.screening import Update
from subspace_fl.transport.messages import Request


@dataclass(frozen=True)
class Outcome:
    adapter: Adapter
    carried: dict[str, Adapter]  # to the next round, such as the method's state
    geometry: diagnostics.Geometry | None
    metrics: dict[str, float | None]


def no_metrics() -> dict[str, Any]:
    """Of a round in which nothing is trained."""
    undefined = dict.fromkeys((*diagnostics.KEYS, "penalty_gradient_share", "train_loss"))
    return undefined | {"examples": 0, "bytes_down": 0, "bytes_up": 0, "clients": [], "dropped": {}}


def sample(
    clients: Iterable[int], rules: Rules, seed: int, server_round: int, attempt: int = 0
) -> list[int]:
    """Who trains in a round: a function of the seed, the round and who is there."""
    present = sorted(clients)
    count = max(1, rules.min_replies, math.floor(rules.fraction_train * len(present) + 0.5))
    if rules.sampling == "turns":
        queue = stream(seed, "turns").permutation(len(present))
        order = np.roll(queue, -count * (server_round - 1 + attempt))
    else:
        order = stream(seed, "sample", server_round, attempt).permutation(len(present))
    return sorted(present[index] for index in order[:count])


def ask(
    method: Method, start: Adapter, server_round: int, chosen: list[int], ranks: Mapping[int, int]
) -> dict[int, Request]:
    objective = method.objective(server_round, len(layer_names(start)))
    own_ranks = {client: ranks.get(client, rank_of(start)) for client in chosen}
    by_rank = {rank: method.with_rank(start, rank) for rank in set(own_ranks.values())}
    return {k: Request(k, server_round, by_rank[rank], objective) for k, rank in own_ranks.items()}


def are_enough(usable: int, asked: int, rules: Rules) -> bool:
    return usable >= (rules.min_replies or math.ceil(asked / 2))


def combine(
    method: Method,
    start: Adapter,
    memory: Adapter,
    requests: Mapping[int, Request],
    updates: Sequence[Update],
    *,
    by_rows: bool,
    lora_alpha: float,
) -> Outcome:
    counts = [update.metrics["num-examples"] if by_rows else 1 for update in updates]
    weights = [count / sum(counts) for count in counts]
    rank, asked = rank_of(start), requests[updates[0].client]
    clients = [method.with_rank(update.adapter, rank) for update in updates]
    after, memory = aggregate(method, clients, weights, start, asked.round, memory)
    geometry = diagnostics.measure(clients, weights, start, after, lora_alpha / rank)
    trained = [name for name in start if is_trained(name, asked.objective.trained_factors)]
    metrics = geometry.metrics | {
        "penalty_gradient_share": _mean(updates, weights, "penalty_gradient_share"),
        "train_loss": _mean(updates, weights, "train_loss"),
        "examples": round(sum(update.metrics.get("examples", 0) for update in updates)),
        "bytes_down": sum(t.nbytes for r in requests.values() for t in (r.train or {}).values()),
        "bytes_up": sum(update.adapter[name].nbytes for update in updates for name in trained),
    }
    return Outcome(after, {"method": memory}, geometry, metrics)


def aggregate(
    method: Method,
    clients: list[Adapter],
    weights: Weights,
    start: Adapter,
    number: int,
    memory: Adapter,
) -> tuple[Adapter, Adapter]:
    after, memory = method.aggregate(clients, weights, start, number, memory)
    if not all(tensor.isfinite().all() for tensor in after.values()):
        raise UserError(f"Round {number} overflowed. Lower learning-rate.")
    return after, memory


def _mean(updates: Sequence[Update], weights: Weights, key: str) -> float | None:
    known = [(p, u.metrics[key]) for u, p in zip(updates, weights, strict=True) if key in u.metrics]
    return sum(p * value for p, value in known) / sum(p for p, _ in known) if known else None
