"""Sending metrics to TensorBoard and to Weights & Biases."""

import importlib.util
import os
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from subspace_fl.common.errors import UserError
from subspace_fl.runs.folder import RunFolder


class Tracker(NamedTuple):
    log: Callable[[int, dict[str, float]], Any]
    close: Callable[[], Any]


def require_trackers(names: Sequence[str]) -> None:
    for name in names:
        if importlib.util.find_spec(name) is None:
            raise UserError(
                f'trackers names {name}, which is not installed: pip install ".[{name}]"'
            )


def open_trackers(names: Sequence[str], folder: RunFolder, first_round: int) -> list[Tracker]:
    openers = {"tensorboard": _tensorboard, "wandb": _wandb}
    return [openers[name](folder, first_round) for name in names]


def _tensorboard(folder: RunFolder, first_round: int) -> Tracker:
    from torch.utils.tensorboard import SummaryWriter

    writer = SummaryWriter(str(folder.path / "tensorboard"), purge_step=first_round)

    def log(server_round: int, metrics: dict[str, float]) -> None:
        for key, value in metrics.items():
            writer.add_scalar(key, value, server_round)

    return Tracker(log, writer.close)


def _wandb(folder: RunFolder, first_round: int) -> Tracker:
    import wandb

    try:
        run = wandb.init(
            project=os.environ.get("WANDB_PROJECT", "subspace-fl"),
            name=folder.path.name,
            id=folder.run_id,
            resume="allow",
            dir=folder.path,
            config=folder.config().as_dict(),
            settings=wandb.Settings(console="off"),  # the log can quote a row
        )
    except wandb.Error as error:
        raise UserError(f"Weights & Biases cannot start: {error}") from error
    return Tracker(lambda server_round, metrics: run.log(metrics, step=server_round), run.finish)
