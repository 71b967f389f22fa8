"""The command line's options and help. The work is done elsewhere."""

from pathlib import Path
from typing import Annotated

import typer

ConfigFile = Annotated[
    Path | None, typer.Argument(metavar="[FILE.toml]", help="A file of config keys.")
]
Assignments = Annotated[
    list[str] | None,
    typer.Option("--set", "-s", metavar="KEY=VALUE", help="Set a config key. Repeatable."),
]
