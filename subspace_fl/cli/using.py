"""`evaluate`, `predict` and `export`."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from subspace_fl.cli.options import Assignments
from subspace_fl.common.console import show_log
from subspace_fl.common.errors import UserError, listing

if TYPE_CHECKING:
    from subspace_fl.config.run_config import Config
    from subspace_fl.data.sources import Source
    from subspace_fl.runs.folder import RunFolder
    from subspace_fl.runs.serving import TrainedRun

Run = Annotated[Path, typer.Argument(metavar="RUN", help="A run's folder.")]
DATA_HELP = "A file, a folder or a Hub id, read as in training."


def evaluate(
    run: Run,
    data: Annotated[str, typer.Option(help=DATA_HELP)],
    assignments: Assignments = None,
) -> None:
    """Score a run's adapter on labelled rows. Prints JSON.

    Example: subspace-fl evaluate runs/first --data test.csv
    """
    folder, config = _open(run, assignments, data)
    sources = _sources(config, labelled=True)
    print(json.dumps(_load(folder, config).evaluate(sources)))


def predict(
    run: Run,
    text: Annotated[str, typer.Argument(help="One text, question or prompt.")] = "",
    data: Annotated[str, typer.Option(help=f"{DATA_HELP} It needs no labels.")] = "",
    pair: Annotated[str, typer.Option(help="A pair's second text, or a prompt's context.")] = "",
    choice: Annotated[
        list[str] | None, typer.Option(help="One of the choices. Repeatable.")
    ] = None,
    system: Annotated[str, typer.Option(help="A system prompt before the text.")] = "",
    max_new_tokens: Annotated[int, typer.Option(min=1, help="The longest answer.")] = 256,
    assignments: Assignments = None,
) -> None:
    """Predict for one text or for a file. Prints a line of JSON for each row.

    Example: subspace-fl predict runs/first "My card has not arrived"
    """
    from subspace_fl.common.paths import DATA_SUFFIXES

    if bool(text.strip()) == bool(data):
        raise UserError("Give either a text or --data FILE.")
    folder, config = _open(run, assignments, data)
    if text.lower().endswith(DATA_SUFFIXES) and " " not in text:
        raise UserError(f"To predict for the rows of a file, write --data {text}")
    from subspace_fl.tasks import task_class
    from subspace_fl.tasks.base import Query

    task = task_class(config.basics.task)
    query = Query(text, pair, [entry for entry in choice or () if entry.strip()], system)
    for name, value in query._asdict().items():
        if value and (data or name not in task.takes):
            where = "--data, whose rows have columns" if data else f"a {config.basics.task} run"
            raise UserError(f"--{name.removesuffix('s')} does not go with {where}.")
    if data:
        sources = _sources(config, labelled=False)
        predictions = _load(folder, config).predict_sources(sources, max_new_tokens)
    else:
        rows = [task.row_for(query)]
        predictions = _load(folder, config).predict(rows, max_new_tokens)
    for prediction in predictions:
        print(json.dumps(prediction, ensure_ascii=False))


def export(
    run: Run,
    target: Annotated[Path, typer.Argument(metavar="DIR", help="A new or empty folder.")],
    assignments: Assignments = None,
) -> None:
    """Merge the adapter into a model that plain Transformers loads.

    It is saved in float32; --set precision=bfloat16 halves it.

    Example: subspace-fl export runs/first my-model
    """
    if target.exists() and (target.is_file() or any(target.iterdir())):
        raise UserError(f"{target.absolute()} already exists and is not an empty folder.")
    folder, config = _open(run, ["precision=float32", "device=cpu", *(assignments or ())])
    from subspace_fl.runs.export import export as merge

    merge(folder, config, target.absolute())
    print(target.absolute())


def _open(run: Path, assignments: list[str] | None, data: str = "") -> "tuple[RunFolder, Config]":
    from subspace_fl.config.keys import Policy
    from subspace_fl.config.run_config import (
        keys_that,
        parse,
        split_assignment,
        with_absolute_paths,
    )
    from subspace_fl.runs.folder import RunFolder

    show_log(on_stderr=True)
    folder = RunFolder.open(run)
    if not folder.weights_path.exists():
        raise UserError(f"{folder.path} has no adapter yet.")
    changes = dict(map(split_assignment, assignments or ()))
    # What the run was trained on, and where, has no say here.
    local: dict[str, object] = {
        "device": "auto",
        "gradient-checkpointing": False,
        "skip-bad-rows": False,
        "encoding": "utf-8",  # another one would read a UTF-8 file as nonsense, without a word
    }
    trained = folder.config()
    local["data-split"] = trained.datasets.eval_split or "validation"
    config = parse(trained.as_dict() | local | changes | ({"data": data} if data else {}))
    settable = keys_that(Policy.USE)
    if fixed := [key for key in changes if key not in settable]:
        raise UserError(f"{fixed[0]} is fixed by the run. Here, set {listing(settable, 20)}.")
    config = with_absolute_paths(config, Path.cwd())
    if Path(config.basics.model).is_absolute() and not Path(config.basics.model).is_dir():
        raise UserError(f"The base model is not at {config.basics.model}. Add --set model=FOLDER.")
    return folder, config


def _sources(config: "Config", *, labelled: bool) -> "list[Source]":
    from subspace_fl.data.reader import Reader
    from subspace_fl.data.sources import training_sources

    sources = training_sources(config.datasets)
    Reader(config.basics.task, config.reading, labelled).task_of(sources[0])
    return sources


def _load(folder: "RunFolder", config: "Config") -> "TrainedRun":
    from subspace_fl.runs.serving import TrainedRun

    return TrainedRun(folder, config)
