"""What differential privacy needs of training: sums to which no unit adds more than length 1.

A unit is a row, or all of a person's rows. The noise is the caller's business.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from typing import TypeVar

import numpy as np
import torch
from transformers.modeling_layers import GradientCheckpointingLayer

from subspace_fl.config.keys import Schedule
from subspace_fl.model.adapter import Adapter, role
from subspace_fl.model.forward import Example
from subspace_fl.model.hardware import memory_advice
from subspace_fl.model.lora import LoraModel
from subspace_fl.model.unit_gradients import (
    Unit,
    unit_gradients,
    unit_passes,
    weighted_sum,
)
from subspace_fl.tasks.base import EVALUATION_CHUNK, Task
from subspace_fl.training import scoring

T = TypeVar("T")

LENGTH = 0.999  # the rest of the bound covers float32's rounding, and that of the masked sum
FITTED_LOSS = 0.25  # below it a unit pulls less, or rows that are learnt would outvote the others
SHORTEST = 1e-12  # of a gradient: the squares of a shorter one would underflow
SIGNAL_WEIGHT = 12.0  # with 1, a language model with very many rows diverges
MOST_LOSS = 8.0  # that a unit adds to an evaluation


@memory_advice()
def bounded_gradient(
    model: LoraModel, task: Task, rows: Sequence[Example], units: Sequence[np.ndarray]
) -> Adapter:
    """The sum of the units' gradients, in float64, for the tensors that require one.

    The factors' and the head's are each scaled to their share of the length, so no model or task
    needs a clipping norm. A unit is given as its row numbers.
    """
    trained = {name: p for name, p in model.parameters.items() if p.requires_grad}
    total = {name: torch.zeros_like(p, dtype=torch.float64) for name, p in trained.items()}
    head, factors = _groups(trained)
    head_share = task.private.head_share if head and factors else float(bool(head))
    condition = task.conditioner(model)
    _without_dropout(model)

    def bounded(group: Sequence[Unit]) -> Adapter | None:
        gradients, losses = unit_gradients(model, group, lambda *of: task.score(*of).losses)
        gradients |= {name: condition(gradients[name]) for name in head}
        pull = LENGTH * (losses / FITTED_LOSS).clamp(0, 1)
        found: Adapter = {}
        for names, share in ((head, head_share), (factors, 1 - head_share)):
            if not names:
                continue
            norms = torch.stack([gradients[name].norm(dim=(1, 2)) for name in names])
            lengths = norms.norm(dim=0)
            if not (lengths + pull).isfinite().all():
                return None
            weights = pull * share**0.5 / lengths.clamp(min=SHORTEST)
            found |= {name: weighted_sum(gradients[name], weights) for name in names}
        return found

    numbers = sum(parameter.numel() for parameter in trained.values())
    for part in _each_pass(model, _in_pieces(task, rows, units), numbers, bounded):
        for name, tensor in part.items():
            total[name] += tensor
    return {name: tensor.cpu() for name, tensor in total.items()}


def score_length(task: Task) -> float:
    """The most that a unit adds to `bounded_scores` as one vector, with the loss over MOST_LOSS."""
    return math.hypot(1, 1, task.tally_length)


@memory_advice()
def bounded_scores(
    model: LoraModel,
    task: Task,
    rows: Sequence[Example],
    units: Sequence[np.ndarray],
    *,
    last: bool = False,
) -> scoring.Sums:
    """As `scoring.evaluate`, but each unit counts once, with its own means."""
    sendable = set(task.tally_names)

    def bounded(group: Sequence[Unit]) -> scoring.Sums | None:
        owners = np.repeat(range(len(group)), [len(unit) for unit in group])
        found = scoring.by_owner(model, task, [row for unit in group for row in unit], owners)
        means = []
        for unit, sums in zip(group, found.values(), strict=True):
            if not all(map(math.isfinite, sums.values())):
                return None
            if last:  # alone, since in a batch rounding could turn another unit's answer
                sums = scoring.total([sums, *(t for _, t in task.judge_answers(model, unit))])
            means.append(_bounded_means(sums, sendable, task.tally_length))
        return scoring.total(means)

    whole = ([rows[index] for index in unit] for unit in units)
    return scoring.total(_each_pass(model, whole, 1, bounded))


@memory_advice()
@torch.no_grad()
def measure_apart(model: LoraModel, task: Task, rows: Sequence[Example]) -> np.ndarray:
    """`task.measure` of each row. One that gives NaN spoils no other."""

    def measure(group: Sequence[Unit]) -> dict[int, float] | None:
        found = task.measure(model.forward, [row for (row,) in group]).tolist()
        numbered = {row.target: value for (row,), value in zip(group, found, strict=True)}
        return numbered if all(map(math.isfinite, found)) else None

    model.module.eval()
    values = np.full(len(rows), np.nan)
    units = ([rows[number]._replace(target=number)] for number in range(len(rows)))
    for part in _each_pass(model, units, 1, measure):
        values[list(part)] = list(part.values())
    return values


def _bounded_means(sums: scoring.Sums, names: set[str], longest: float) -> scoring.Sums:
    tally = {name: value for name, value in sums.items() if name in names}
    rows, count, loss = sums["rows"], sums["count"], sums["loss-sum"]
    length = math.hypot(*tally.values())
    scale = min(1 / rows, longest / length) if length else 0
    own = {"rows": 1, "count": 1, "loss-sum": min(max(loss / count, 0), MOST_LOSS)}
    return own | {name: scale * value for name, value in tally.items()}


def step(
    model: LoraModel, task: Task, gradient: Adapter, deviation: float, schedule: Schedule
) -> Adapter:
    """The movement for a gradient at the loaded adapter, whose noise has this `deviation`.

    Dividing by the gradient's own size needs no count of rows, and makes a rate the most that the
    noise moves a typical entry. Signal of that size would throw the factors off, so it counts more.
    """
    head, factors = _groups(gradient)
    groups = (
        (head, schedule.head_learning_rate, 1),
        (factors, schedule.learning_rate, SIGNAL_WEIGHT),
    )
    movement: Adapter = {}
    for names, rate, weight in (group for group in groups if group[0]):
        entries = torch.cat([gradient[name].flatten() for name in names]).double()
        by_chance = deviation**2 * (1 + 2 * math.sqrt(2 / len(entries)))
        signal = math.sqrt(max(0, entries.square().mean().item() - by_chance))
        scale = -float(rate) / math.hypot(deviation, weight * signal)
        movement |= {name: (scale * gradient[name]).float() for name in names}
    condition = task.conditioner(model)
    return movement | {name: condition(movement[name].to(model.device)).cpu() for name in head}


def _groups(tensors: Adapter | dict[str, torch.nn.Parameter]) -> tuple[list[str], list[str]]:
    head = [name for name in tensors if role(name) == "head"]
    return head, [name for name in tensors if name not in head]


def _in_pieces(task: Task, rows: Sequence[Example], units: Sequence[np.ndarray]) -> Iterator[Unit]:
    return ([piece for index in unit for piece in task.pieces(rows[index])] for unit in units)


def _each_pass(
    model: LoraModel,
    units: Iterator[Unit],
    numbers: int,
    work: Callable[[Sequence[Unit]], T | None],
) -> Iterator[T]:
    """`work` gives None for NaN or infinity. That can spread within a pass, so its units then go
    one by one, and those that cause it add nothing."""
    while chunk := list(islice(units, EVALUATION_CHUNK)):
        for group in unit_passes(model, chunk, numbers):
            found = [work(group)]
            if found[0] is None and len(group) > 1:
                found = [work([unit]) for unit in group]
            yield from (part for part in found if part is not None)


def _without_dropout(model: LoraModel) -> None:
    """A row's mask would depend on the rows before it. Checkpointing needs its layers to train."""
    for module in model.module.modules():
        module.training = isinstance(module, GradientCheckpointingLayer)
