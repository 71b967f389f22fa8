"""A client's local training."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import torch

from subspace_fl.config.keys import Schedule
from subspace_fl.model.adapter import Adapter
from subspace_fl.model.forward import Example
from subspace_fl.model.hardware import memory_advice
from subspace_fl.model.lora import LoraModel
from subspace_fl.objective import Objective
from subspace_fl.tasks.base import Task
from subspace_fl.training.optimizer import AdapterOptimizer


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

    With the client's `class_counts`, the task may train its output layer in its own way.
    """
    torch.manual_seed(seed)
    steps = list(batches(len(rows), schedule, seed))
    if schedule.head_learning_rate == "auto":
        schedule = replace(schedule, head_learning_rate=task.head_learning_rate)
    rate, head_rate, output = schedule.learning_rate, float(schedule.head_learning_rate), None
    if rate == "auto":
        rate = task.pace * automatic_rate(model.pretrained.text_config.hidden_size, len(steps))
    if class_counts is not None:
        first = (rows[index] for index in np.concatenate(steps)[: len(rows)])
        output = task.head_trainer(model, first, class_counts, schedule)
    if output:
        head_rate = min(head_rate, rate)  # for the head's hidden layers and its bias
    scorer = output.scorer if output else model.forward
    faint = task.faint_gradient if schedule.classifier == "fitted" else 0.0
    optimizer = AdapterOptimizer(
        model, objective, rate, head_rate, schedule.adam_beta1, output, faint
    )
    model.module.train()
    metrics = {"steps": float(len(steps)), "examples": float(sum(map(len, steps)))}
    total_loss, total_count = torch.zeros((), device=model.device), 0
    for step, indices in enumerate(steps, 1):
        batch = [piece for index in indices for piece in task.pieces(rows[index])]
        # Dividing by the whole batch's count makes the gradient independent of the passes.
        count = sum(map(task.count, batch))
        for group in model.forward.passes(batch):
            loss = task.score(scorer, [batch[index] for index in group]).loss
            (loss / count).backward()
            total_loss += loss.detach()
            del loss  # its autograd nodes would tie the next CUDA graph to this stream
        total_count += count
        if step == len(steps) and (share := optimizer.penalty.mu_gradient_share()) is not None:
            metrics["penalty_gradient_share"] = share
        optimizer.step(schedule.max_grad_norm)
    metrics["train_loss"] = total_loss.item() / total_count
    return model.read(objective.trained_factors), metrics
