"""A client's reply as whole numbers that add up modulo 2⁶⁴, and what their total means."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from subspace_fl.common.errors import Refusal
from subspace_fl.lowrank import Factors, basis_overlap, difference, squared_norm
from subspace_fl.model.adapter import Adapter, layer_groups, parts, stack

MAX_CLIENTS = 255
LIMIT = 2.0**55  # of one client's numbers, so that no sum can wrap around
STEP = 2.0**-28  # of a weighted movement
FINE_STEP = 2.0**-52  # of a single value, which travels as its whole part and the rest
# Each is summed over clients: those in the first line as they are, the others times the weight.
TRAINING_VALUES = (
    *("weight", "examples", "bounded", "overlap", "has_overlap"),
    *("train_loss", "factors²", "head²", "share", "has_share"),
    *("drift", "weighted_drift", "step", "size"),
)


@dataclass(frozen=True)
class Layout:
    values: Sequence[str]
    shapes: Mapping[str, torch.Size]  # of the tensors that are trained

    @property
    def size(self) -> int:
        return 1 + 2 * len(self.values) + sum(shape.numel() for shape in self.shapes.values())

    def encode(self, values: Mapping[str, float], movement: Adapter) -> np.ndarray:
        """A 1, by which the server knows a true total; the values; and weight × `movement`."""
        vector = np.empty(self.size, np.int64)
        single = np.array([values.get(name, 0) for name in self.values], np.float64)
        _require_within(single, LIMIT, "its loss or counts")
        rests = np.rint((single - np.floor(single)) / FINE_STEP)
        end = 1 + 2 * len(single)
        vector[:end] = [1, *np.floor(single), *rests]
        for name, shape in self.shapes.items():
            steps = movement[name].double().flatten().numpy() * (values["weight"] / STEP)
            _require_within(steps, LIMIT, "its update")
            vector[end : (end := end + shape.numel())] = np.rint(steps)
        return vector

    def decode(self, total: np.ndarray) -> tuple[dict[str, float], Adapter]:
        """The values' sums, and the mean movement."""
        end = 1 + 2 * len(self.values)
        wholes, rests = total[1:end].reshape(2, -1)
        values = dict(zip(self.values, (wholes + rests * FINE_STEP).tolist(), strict=True))
        movement = {}
        for name, shape in self.shapes.items():
            part = total[end : (end := end + shape.numel())] * (STEP / values["weight"])
            movement[name] = torch.from_numpy(part).float().view(shape)
        return values, movement


def describe_update(
    start: Adapter, movement: Adapter, metrics: Mapping[str, float], weight: float, scale: float
) -> dict[str, float]:
    """`TRAINING_VALUES` but for "bounded", from which the server has a round's diagnostics."""
    after = start | {name: start[name] + change for name, change in movement.items()}
    drift, size = squared_sizes(after, start, scale)
    overlaps = [
        basis_overlap(stack(after, layers).b, stack(start, layers).b)
        for layers in layer_groups(start)
    ]
    overlap = torch.cat(overlaps).nanmean().item()
    factors, head = parts(movement)
    weighted = {
        "train_loss": metrics.get("train_loss", 0),
        "factors²": norm(factors) ** 2,
        "head²": norm(head) ** 2,
        "share": metrics.get("penalty_gradient_share", 0),
        "has_share": "penalty_gradient_share" in metrics,
        "drift": drift,
        "weighted_drift": weight * drift,
        "step": math.sqrt(drift),
        "size": math.sqrt(size),
    }
    found = {name: weight * value for name, value in weighted.items()}
    known = (
        {"overlap": overlap, "has_overlap": 1}
        if overlap == overlap
        else {"overlap": 0, "has_overlap": 0}
    )
    return found | known | {"weight": weight, "examples": metrics.get("examples", 0)}


def squared_sizes(adapter: Adapter, reference: Adapter, scale: float) -> tuple[float, float]:
    """‖ΔW − ΔW_g‖² and ‖ΔW‖², over all layers."""
    moved = whole = 0.0
    for layers in layer_groups(adapter):
        pair, old = (Factors(*(t.double() for t in stack(x, layers))) for x in (adapter, reference))
        moved += squared_norm(difference(pair, old)).item()
        whole += squared_norm(pair).item()
    return scale**2 * max(moved, 0), scale**2 * whole


def norm(tensors: Adapter) -> float:
    return math.hypot(*(tensor.norm().item() for tensor in tensors.values()))


def _require_within(numbers: np.ndarray, limit: float, what: str) -> None:
    if not (np.abs(numbers) < limit).all():
        raise Refusal(f"NaN, infinity or a number too large to add up in {what}")
