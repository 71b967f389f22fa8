"""The `subspace-fl` command. Each command imports what it needs, so that help is instant."""

import os
import sys
from typing import Annotated

import typer
import typer.core

from subspace_fl import __version__
from subspace_fl.cli import federation, research, training, using
from subspace_fl.common.errors import UserError

typer.core.HAS_RICH = False  # or it escapes "[required]" for Rich, even in plain help
app = typer.Typer(
    help="Federated LoRA fine-tuning of language models.",
    add_completion=False,
    pretty_exceptions_enable=False,
    no_args_is_help=True,
    rich_markup_mode=None,
)
for command in (
    *(training.run, training.check),
    *(using.evaluate, using.predict, using.export, using.personalize),
    *(research.compare, research.report),
    *(
        federation.prepare,
        federation.admit,
        federation.dismiss,
        federation.renew,
        federation.submit,
    ),
    *(federation.join, federation.pin, federation.node, federation.audit, federation.rehearse),
):
    app.command()(command)


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"subspace-fl {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version and exit.")
    ] = False,
) -> None:
    pass


def main() -> None:
    os.environ.setdefault("FLWR_TELEMETRY_ENABLED", "0")
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    sys.stdout.reconfigure(encoding="utf-8")  # type: ignore[union-attr]
    try:
        app()
    except (UserError, OSError) as error:
        sys.exit(f"Error: {error}")
