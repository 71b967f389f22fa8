"""`run` and `check`."""

import shlex
from pathlib import Path
from typing import Annotated

import typer

from subspace_fl.cli.options import Assignments, ConfigFile, config_from
from subspace_fl.common.console import show_log


def run(file: ConfigFile = None, assignments: Assignments = None) -> None:
    """Simulate a federated run in this process.

    With no keys it is the demo. docs/configuration.md lists the keys.

    Example: subspace-fl run --set data=tickets.csv --set model=FacebookAI/roberta-base
    """
    from subspace_fl.runs.folder import inherit

    settings = inherit(config_from(file, assignments))
    show_log()
    try:
        from subspace_fl.server_app import run_in_process

        run_in_process(settings)
    except KeyboardInterrupt:
        if Path(settings.output.output_dir, "run.json").exists():
            folder = shlex.quote(f"output-dir={settings.output.output_dir}")
            print(f"\nStopped. To go on: subspace-fl run --set resume=true --set {folder}")
        raise typer.Exit(130) from None


def check(
    file: ConfigFile = None,
    assignments: Assignments = None,
    deployment: Annotated[
        bool, typer.Option("--deployment", help="Read the config as `submit` would, without data.")
    ] = False,
) -> None:
    """Validate a config and its data without training.

    Shows a row as the model will see it, each client's size and label mix, and the bytes per round.
    For a private run it shows the noise, the rounds and their ε. It loads the tokenizer, but
    no weights.

    Example: subspace-fl check --set data=tickets.csv
    """
    from subspace_fl.data.sources import training_sources

    config = config_from(file, assignments)
    if not deployment:
        training_sources(config.datasets)  # a missing file is reported before PyTorch is imported
    from subspace_fl.cli.preview import preview, preview_deployment

    show_log()
    (preview_deployment if deployment else preview)(config)
