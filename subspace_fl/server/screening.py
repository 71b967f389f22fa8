"""Deciding which replies may reach the global adapter."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from statistics import median

import numpy as np

from subspace_fl.model.adapter import Adapter, is_trained, role
from subspace_fl.transport.messages import NO_REPLY, Reply, Request

DIVERGENCE_NEEDS_REPLIES = 3
FITTED_LOSS = 0.01  # below it, a client may hardly move


@dataclass(frozen=True)
class Update:
    client: int
    adapter: Adapter  # whole: what the client did not train is as it was sent
    metrics: dict[str, float]
    movement: tuple[float, float]  # how far the factors and the head went from what was sent


class _UnusableError(Exception):
    pass


def screen(
    requests: Mapping[int, Request], replies: Mapping[int, Reply], max_ratio: float
) -> tuple[list[Update], dict[int, str]]:
    """The usable updates in the order of their clients, and why each other client is dropped."""
    updates, dropped = [], {}
    for client in sorted(requests):
        try:
            updates.append(_read(requests[client], replies.get(client, NO_REPLY)))
        except _UnusableError as reason:
            dropped[client] = str(reason)
    if max_ratio and len(updates) >= DIVERGENCE_NEEDS_REPLIES:
        # Beside clients that fit their rows already, any honest step looks large.
        fitted = median(u.metrics.get("train_loss", math.inf) for u in updates) < FITTED_LOSS
        for update, ratio in zip(updates, _size_ratios(updates), strict=True):
            if ratio > max_ratio and (
                not fitted or _outgrows(update, requests[update.client].train or {})
            ):
                dropped[update.client] = (
                    f"diverged: its update is {ratio:.3g} times the median size"
                )
    return [update for update in updates if update.client not in dropped], dropped


def _read(request: Request, reply: Reply) -> Update:
    if reply.failure:
        raise _UnusableError(reply.failure)
    sent, tensors, metrics = request.train or {}, reply.trained, reply.metrics
    if not all(map(math.isfinite, metrics.values())):
        raise _UnusableError("NaN or infinity in its loss or counts")
    if metrics.get("num-examples", 0) <= 0 or metrics.get("steps", 1) <= 0:
        raise _UnusableError("its count of rows is zero or less")
    if metrics.get("server-round", request.round) != request.round:
        raise _UnusableError(f"it answered round {metrics['server-round']}")
    if unknown := tensors.keys() - sent.keys():
        raise _UnusableError(f"unknown array {min(unknown)[:200]!r}")

    moved = {"factors": 0.0, "head": 0.0}
    for name, start in sent.items():
        if name not in tensors:
            if is_trained(name, request.objective.trained_factors):
                raise _UnusableError(f"array {name} is missing")
            continue
        if tensors[name].shape != start.shape:
            raise _UnusableError(f"wrong shape {tuple(tensors[name].shape)} for {name}")
        distance = tensors[name].dist(start).item()
        if not math.isfinite(distance):
            raise _UnusableError(f"NaN or infinity in {name}")
        moved["head" if role(name) == "head" else "factors"] += distance**2
    movement = math.sqrt(moved["factors"]), math.sqrt(moved["head"])
    return Update(request.client, sent | tensors, metrics, movement)


def _outgrows(update: Update, sent: Adapter) -> bool:
    """Whether the update is larger than the whole adapter that it started from."""
    return math.hypot(*update.movement) > math.hypot(*(t.norm().item() for t in sent.values()))


def _size_ratios(updates: list[Update]) -> np.ndarray:
    """Each update's size over the median size, for the factors or the head, whichever is worse.

    A client that takes n times as many steps may honestly go n times as far, so others' sizes are
    first scaled up to its number of steps.
    """
    steps = np.array([u.metrics.get("steps", u.metrics["num-examples"]) for u in updates])
    sizes = np.array([update.movement for update in updates])  # (clients, 2)
    allowance = np.maximum(1, steps[:, None] / steps[None, :])
    medians = np.median(allowance[:, :, None] * sizes[None], axis=1)
    return np.divide(sizes, medians, out=np.zeros_like(sizes), where=medians > 0).max(1)
