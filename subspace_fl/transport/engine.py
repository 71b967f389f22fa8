"""Which of Flower's engines this process belongs to, and which folder the user's paths count from.

A SuperLink outlives the `flwr run` that started it and keeps that command's folder, so it may stand
in another project. Both apps import this module before Ray starts.
"""

import logging
import os
import sys
import tomllib
import warnings
from pathlib import Path

from flwr.app import Message, RecordDict
from flwr.serverapp import Grid

from subspace_fl.common import paths
from subspace_fl.common.errors import UserError
from subspace_fl.config.run_config import Config, with_absolute_paths

_SIMULATION_FLAG = "SUBSPACE_FL_SIMULATION"
LAUNCH_FOLDER = Path.cwd()

# Flower shows all deprecation warnings, and PyTorch raises this one about its own code.
warnings.filterwarnings("ignore", r"`torch\.jit\.script", DeprecationWarning)

if Path(sys.argv[0]).stem == "flwr-simulation":
    os.environ[_SIMULATION_FLAG] = "1"  # Ray's workers inherit it
    # Ray puts the working folder first on its workers' path: make that the submitted app.
    os.chdir(paths.PACKAGE.parent)
    # Flower grants clients no GPU by default, and Ray would then hide the GPUs from them.
    os.environ.setdefault("RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO", "0")


def is_simulation() -> bool:
    """Decided by how the process was started, so no message and no config can change it."""
    return _SIMULATION_FLAG in os.environ


def warm_up(grid: Grid, nodes: list[int]) -> dict[str, int]:
    """Let the workers do their imports while the server does its own. Returns who is busy."""
    pushed = grid.push_messages([Message(RecordDict(), node, "query.warm_up") for node in nodes])
    return dict(zip(pushed, nodes, strict=True))


def resolve_paths(config: Config) -> Config:
    """Relative paths count from the SuperLink's folder, if that holds this same app."""
    if _holds_this_app(LAUNCH_FOLDER):
        return with_absolute_paths(config, LAUNCH_FOLDER)
    refusal = (
        f"the SuperLink was started in {LAUNCH_FOLDER}, which does not hold this app. Give "
        """absolute paths, as in -c 'output-dir="/home/me/run"', or end the flower-superlink """
        "process and start again from the app's folder."
    )
    return with_absolute_paths(config, LAUNCH_FOLDER, refusal=refusal)


def hide_tracebacks_of_user_errors() -> None:
    """Only an exception marks a run as failed, and Flower logs each with its traceback."""

    def shorten(record: logging.LogRecord) -> bool:
        if record.exc_info and isinstance(error := record.exc_info[1], UserError):
            record.msg, record.args, record.exc_info = str(error), (), None
        return True

    logging.getLogger("flwr").addFilter(shorten)


def _holds_this_app(folder: Path) -> bool:
    def app_table(root: Path) -> object:
        return tomllib.loads((root / "pyproject.toml").read_text("utf-8"))["tool"]["flwr"]["app"]

    try:
        same_config = app_table(folder) == app_table(paths.PACKAGE.parent)
    except (OSError, KeyError, ValueError):
        return False
    return same_config and paths.code_digest(folder / paths.PACKAGE.name) == paths.code_digest()
