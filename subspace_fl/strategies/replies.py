"""Deciding which replies may reach the global adapter."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from statistics import median

import numpy as np
from flwr.app import Message

from subspace_fl.adapter import Adapter, is_trained, role
from subspace_fl.flower.records import from_record

DIVERGENCE_NEEDS_REPLIES = 3
FITTED_LOSS = 0.01  # below it, a client may hardly move


@dataclass(frozen=True)
class Update:
    node: int
    rows: float
    adapter: Adapter  # whole: what the client did not train is as it was sent
    metrics: dict[str, float]
    movement: tuple[float, float]  # how far the factors and the head went from what was sent


class _UnusableError(Exception):
    pass


def screen(
    replies: Iterable[Message],
    sent: Mapping[int, Adapter],
    trained_factors: str,
    server_round: int,
    max_ratio: float,
) -> tuple[list[Update], dict[int, str]]:
    """The usable updates in the order of their nodes, and why each other node is dropped."""
    by_node = {reply.metadata.src_node_id: reply for reply in replies}
    updates, dropped = [], {}
    for node in sorted(sent):
        try:
            if node not in by_node:
                raise _UnusableError("no reply in time")
            updates.append(_read(by_node[node], sent[node], trained_factors, server_round))
        except _UnusableError as reason:
            dropped[node] = str(reason)
    if max_ratio and len(updates) >= DIVERGENCE_NEEDS_REPLIES:
        # Beside clients that fit their rows already, any honest step looks large.
        fitted = median(u.metrics.get("train_loss", math.inf) for u in updates) < FITTED_LOSS
        for update, ratio in zip(updates, _size_ratios(updates), strict=True):
            if ratio > max_ratio and (not fitted or _outgrows(update, sent[update.node])):
                dropped[update.node] = f"diverged: its update is {ratio:.3g} times the median size"
    return [update for update in updates if update.node not in dropped], dropped


def _read(reply: Message, sent: Adapter, trained_factors: str, server_round: int) -> Update:
    if reply.has_error():
        raise _UnusableError(reply.error.reason or f"error {reply.error.code}")
    content = reply.content
    counted = [record for record in content.metric_records.values() if "num-examples" in record]
    if len(content.array_records) != 1 or len(counted) != 1:
        raise _UnusableError(
            "a reply needs one ArrayRecord, and one MetricRecord with num-examples"
        )
    metrics = {key: value for key, value in counted[0].items() if not isinstance(value, list)}
    if not all(map(math.isfinite, metrics.values())):
        raise _UnusableError("NaN or infinity in its loss or counts")
    if metrics.get("num-examples", 0) <= 0 or metrics.get("steps", 1) <= 0:
        raise _UnusableError("its count of rows is zero or less")
    if metrics.get("server-round", server_round) != server_round:
        raise _UnusableError(f"it answered round {metrics['server-round']}")
    try:
        tensors = from_record(next(iter(content.array_records.values())))
    except (ValueError, TypeError) as error:
        raise _UnusableError("its arrays cannot be read") from error
    if unknown := tensors.keys() - sent.keys():
        raise _UnusableError(f"unknown array {min(unknown)[:200]!r}")

    moved = {"factors": 0.0, "head": 0.0}
    for name, start in sent.items():
        if name not in tensors:
            if is_trained(name, trained_factors):
                raise _UnusableError(f"array {name} is missing")
            continue
        if tensors[name].shape != start.shape:
            raise _UnusableError(f"wrong shape {tuple(tensors[name].shape)} for {name}")
        distance = tensors[name].dist(start).item()
        if not math.isfinite(distance):
            raise _UnusableError(f"NaN or infinity in {name}")
        moved["head" if role(name) == "head" else "factors"] += distance**2
    movement = math.sqrt(moved["factors"]), math.sqrt(moved["head"])
    return Update(
        reply.metadata.src_node_id, metrics["num-examples"], sent | tensors, metrics, movement
    )


def _outgrows(update: Update, sent: Adapter) -> bool:
    """Whether the update is larger than the whole adapter that it started from."""
    return math.hypot(*update.movement) > math.hypot(*(t.norm().item() for t in sent.values()))


def _size_ratios(updates: list[Update]) -> np.ndarray:
    """Each update's size over the median size, for the factors or the head, whichever is worse.

    A client that takes n times as many steps may honestly go n times as far, so others' sizes are
    first scaled up to its number of steps.
    """
    steps = np.array([update.metrics.get("steps", update.rows) for update in updates])
    sizes = np.array([update.movement for update in updates])  # (clients, 2)
    allowance = np.maximum(1, steps[:, None] / steps[None, :])
    medians = np.median(allowance[:, :, None] * sizes[None], axis=1)
    return np.divide(sizes, medians, out=np.zeros_like(sizes), where=medians > 0).max(1)
