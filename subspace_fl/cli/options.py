"""The command line's options and help. The work is done elsewhere."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

if TYPE_CHECKING:
    from subspace_fl.config.run_config import Config

ConfigFile = Annotated[
    Path | None, typer.Argument(metavar="[FILE.toml]", help="A file of config keys.")
]
Assignments = Annotated[
    list[str] | None,
    typer.Option("--set", "-s", metavar="KEY=VALUE", help="Set a config key. Repeatable."),
]


def config_from(file: Path | None, assignments: list[str] | None) -> "Config":
    """The config that these two options give, with its paths counted from the current folder."""
    from subspace_fl.config.run_config import with_absolute_paths
    from subspace_fl.runs.folder import load_config

    return with_absolute_paths(load_config(file, assignments or ()), Path.cwd())
