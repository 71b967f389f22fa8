"""`compare` and `report`."""

from pathlib import Path
from typing import Annotated

import typer

from subspace_fl.cli.options import Assignments
from subspace_fl.common.console import show_log

Values = list[str] | None
Columns = Annotated[
    str, typer.Option(metavar="A,B", help="The table's columns, such as accuracy,macro_f1,seconds.")
]


def compare(
    file: Annotated[
        Path | None, typer.Argument(metavar="[FILE.toml]", help="A comparison; flags add to it.")
    ] = None,
    strategies: Annotated[
        str,
        typer.Option(
            metavar="A,B", help="Methods, centralized, head-only, local-only, personal, or all."
        ),
    ] = "",
    seeds: Annotated[str, typer.Option(metavar="1,2", help="[default: 42,43,44]")] = "",
    sweep: Annotated[
        Values,
        typer.Option(metavar="KEY=A,B", help="Tune a key for each method, on validation rows."),
    ] = None,
    vary: Annotated[
        Values, typer.Option(metavar="KEY=A,B", help="Report each value of a key as its own row.")
    ] = None,
    assignments: Assignments = None,
    baseline: Annotated[str, typer.Option(help="The row that differences count from.")] = "",
    columns: Columns = "",
    output_dir: Annotated[
        Path | None, typer.Option(help="[default: comparisons/, by the file's name or the flags]")
    ] = None,
    workers: Annotated[
        int, typer.Option(min=0, help="Runs at a time. [default: one for each GPU, or 1]")
    ] = 0,
) -> None:
    """Compare methods on the same split, clients and batches.

    Prints a table and writes a report. The same command again goes on where it stopped.

    Example: subspace-fl compare --strategies subspace-reg,fedavg --sweep learning-rate=3e-4,1e-3
    """
    from subspace_fl.compare.plan import load_plan

    keys = sweep or [], vary or [], assignments or []
    plan = load_plan(file, strategies, seeds, *keys, baseline, columns)
    from subspace_fl.compare.runner import run_comparison

    show_log()
    try:
        run_comparison(
            plan, output_dir or Path("comparisons", file.stem if file else plan.digest()), workers
        )
    except KeyboardInterrupt:
        print("\nStopped. The same command goes on from here.")
        raise typer.Exit(130) from None


def report(
    folder: Annotated[Path, typer.Argument(help="A run's or a comparison's, finished or not.")],
    columns: Columns = "",
) -> None:
    """Write report.html, and its figures as files.

    Example: subspace-fl report runs/first
    """
    from subspace_fl.config.run_config import items
    from subspace_fl.report import write_report

    print(write_report(folder.absolute(), items(columns)))
