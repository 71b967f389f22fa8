"""Evaluation as sums, which add up across clients. `Task.metrics` turns them into scores."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain

import numpy as np

from subspace_fl.model.forward import Example
from subspace_fl.model.lora import LoraModel
from subspace_fl.tasks.base import Task

Sums = dict[str, float]


def evaluate(model: LoraModel, task: Task, rows: Sequence[Example], *, last: bool = False) -> Sums:
    """In a run's `last` evaluation, a task may also generate answers and judge them."""
    return total(by_owner(model, task, rows, np.zeros(len(rows), int), last=last).values())


def by_owner(
    model: LoraModel, task: Task, rows: Sequence[Example], owners: np.ndarray, *, last: bool = False
) -> dict[int, Sums]:
    """The sums of each number in `owners`, which has one for each row."""
    whose = owners.tolist()
    sums = {owner: Counter(rows=count) for owner, count in sorted(Counter(whose).items())}
    answers = task.judge_answers(model, rows) if last else ()
    for number, tally in chain(task.judge(model, rows), answers):
        sums[whose[number]].update(tally)
    return {owner: dict(own) for owner, own in sums.items()}


def total(parts: Iterable[Mapping[str, float]]) -> Sums:
    sums = Counter({"rows": 0, "count": 0, "loss-sum": 0})
    for part in parts:
        sums.update(part)
    return dict(sums)


def numbers_in(scores: Mapping[str, object]) -> dict[str, float]:
    """Without the tables, such as `by_class`."""
    return {name: value for name, value in scores.items() if isinstance(value, int | float)}
