"""A client's local training, and evaluation."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch

from subspace_fl.adapter import Adapter, is_trained
from subspace_fl.objective import Objective
from subspace_fl.tasks.base import Example, Model, Scores, Task
from subspace_fl.training.classifier import SAMPLE_ROWS, Discounted, OutputOptimizer
from subspace_fl.training.hardware import memory_advice
from subspace_fl.training.model import LoraModel
from subspace_fl.training.optimizer import AdapterOptimizer

EVALUATION_CHUNK = 4096  # rows held in memory, and sorted by length, at a time


@dataclass(frozen=True)
class Schedule:
    local_epochs: int = 1
    max_local_examples: int = 0
    batch_size: int = 16
    max_tokens_per_pass: int = 0
    learning_rate: float | Literal["auto"] = 1e-3
    head_learning_rate: float = 1e-3
    adam_beta1: float = 0.9
    max_grad_norm: float = 1.0


def automatic_rate(width: int, steps: int) -> float:
    """Adam moves a wider model further in a step, and a client drifts further in more steps."""
    return 0.04 / math.sqrt(width * min(max(steps, 4), 100))


def batches(count: int, schedule: Schedule, seed: int) -> Iterator[np.ndarray]:
    """Row numbers for each step: this round's rows are drawn once, then shuffled each epoch."""
    random = np.random.default_rng(seed)
    chosen = random.permutation(count)[: schedule.max_local_examples or count]
    for _ in range(schedule.local_epochs):
        yield from np.split(chosen, range(schedule.batch_size, len(chosen), schedule.batch_size))
        chosen = random.permutation(chosen)


@memory_advice()
def train(
    model: LoraModel,
    task: Task,
    rows: Sequence[Example],
    objective: Objective,
    schedule: Schedule,
    seed: int,
    class_counts: np.ndarray | None = None,
) -> tuple[Adapter, dict[str, float]]:
    """Train the loaded adapter with a fresh AdamW. Returns the trained tensors, and metrics.

    With the client's `class_counts`, a classifier is trained as in `classifier.py`.
    """
    torch.manual_seed(seed)
    steps = list(batches(len(rows), schedule, seed))
    forward: Model = model.forward
    rate, head_rate, output = schedule.learning_rate, schedule.head_learning_rate, None
    if rate == "auto":
        rate = automatic_rate(model.checkpoint.text_config.hidden_size, len(steps))
    if class_counts is not None:
        sample = [rows[index] for index in np.concatenate(steps)[: min(len(rows), SAMPLE_ROWS)]]
        forward = Discounted(model.forward, class_counts)
        output = OutputOptimizer(model, sample, head_rate, schedule.max_tokens_per_pass)
        head_rate = min(head_rate, rate)  # for its hidden layers and its bias
    optimizer = AdapterOptimizer(model, objective, rate, head_rate, schedule.adam_beta1, output)
    model.module.train()
    metrics = {"steps": float(len(steps)), "examples": float(sum(map(len, steps)))}
    total_loss, total_count = torch.zeros((), device=model.device), 0
    for step, indices in enumerate(steps, 1):
        batch = [piece for index in indices for piece in task.pieces(rows[index])]
        # Dividing by the whole batch's count makes the gradient independent of the passes.
        count = sum(map(task.count, batch))
        for group in model.forward.passes(batch, schedule.max_tokens_per_pass):
            loss = task.score(forward, [batch[index] for index in group]).loss
            (loss / count).backward()
            total_loss += loss.detach()
            del loss  # its autograd nodes would tie the next CUDA graph to this stream
        total_count += count
        if step == len(steps) and (share := optimizer.mu_gradient_share()) is not None:
            metrics["penalty_gradient_share"] = share
        optimizer.step(schedule.max_grad_norm)
    metrics["train_loss"] = total_loss.item() / total_count
    trained = objective.trained_factors
    return {name: t for name, t in model.read().items() if is_trained(name, trained)}, metrics


def score_rows(
    model: LoraModel, task: Task, rows: Sequence[Example], max_tokens: int = 0
) -> Iterator[tuple[list[int], Scores]]:
    """The scores of all rows, pass by pass, each with the row numbers that it holds."""
    model.module.eval()
    for start in range(0, len(rows), EVALUATION_CHUNK):
        numbers = range(start, min(start + EVALUATION_CHUNK, len(rows)))
        pieces = [(number, piece) for number in numbers for piece in task.pieces(rows[number])]
        chunk = [piece for _, piece in pieces]
        for group in model.forward.passes(chunk, max_tokens):
            with torch.no_grad(), memory_advice():
                scores = task.score(model.forward, [chunk[index] for index in group])
            yield [pieces[index][0] for index in group], scores


def evaluate(
    model: LoraModel, task: Task, rows: Sequence[Example], max_tokens: int = 0
) -> dict[str, float]:
    """Sums over the rows, which add up across clients. `tasks.metrics` turns them into means."""
    sums = torch.zeros(2, dtype=torch.float64, device=model.device)
    count = 0
    for _, scores in score_rows(model, task, rows, max_tokens):
        sums[0] += scores.loss
        sums[1] += scores.correct
        count += scores.count
    loss, correct = sums.tolist()
    return {"rows": len(rows), "count": count, "loss-sum": loss, "correct": correct}
