"""`evaluate`, `predict`, `export` and `personalize`."""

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
LONGEST_ANSWER = 256
SET_BY_PERSONALIZE = ("data", "init-adapter", "output-dir", "resume", "partitioner", "num-clients")
OF_THE_RUNS_DATA = (
    *("data-config", "data-split", "eval-data", "eval-split", "encoding"),
    *("validation-fraction", "max-train-rows", "max-eval-rows"),
)
DATA_HELP = "A file, a folder or a Hub id, read as in training."


def evaluate(
    run: Run,
    data: Annotated[str, typer.Option(help=DATA_HELP)],
    max_new_tokens: Annotated[
        int | None,
        typer.Option(min=0, help="Generate answers of up to this length, and score them."),
    ] = None,
    answer_pattern: Annotated[
        str, typer.Option(metavar="REGEX", help="Finds the final answer, for exact_match.")
    ] = "",
    assignments: Assignments = None,
) -> None:
    """Score a run's adapter on labelled rows. Prints JSON.

    Example: subspace-fl evaluate runs/first --data test.csv
    """
    folder, config = _open(run, assignments, data)
    if max_new_tokens is not None:
        config = config.replace(max_new_tokens=max_new_tokens)
    if answer_pattern:
        length = config.answers.max_new_tokens or LONGEST_ANSWER
        config = config.replace(answer_pattern=answer_pattern, max_new_tokens=length)
    sources = _sources(config, labelled=True)
    print(json.dumps(_load(folder, config).evaluate(sources), ensure_ascii=False))


def predict(
    run: Run,
    text: Annotated[str, typer.Argument(help="One text, question or prompt.")] = "",
    data: Annotated[str, typer.Option(help=f"{DATA_HELP} It needs no labels.")] = "",
    pair: Annotated[str, typer.Option(help="A pair's second text, or a prompt's context.")] = "",
    choice: Annotated[
        list[str] | None, typer.Option(help="One of the choices. Repeatable.")
    ] = None,
    system: Annotated[str, typer.Option(help="A system prompt before the text.")] = "",
    max_new_tokens: Annotated[
        int, typer.Option(min=1, help="The longest answer.")
    ] = LONGEST_ANSWER,
    top_k: Annotated[int, typer.Option(min=0, help="Also list this many classes or choices.")] = 0,
    id_column: Annotated[
        str, typer.Option(help="A column of --data to copy into each line. Unset, one named id.")
    ] = "",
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
    from subspace_fl.tasks.base import Query, Wanted

    task = task_class(config.basics.task)
    query = Query(text, pair, [entry for entry in choice or () if entry.strip()], system)
    for name, value in query._asdict().items():
        if value and (data or name not in task.takes):
            where = "--data, whose rows have columns" if data else f"a {config.basics.task} run"
            raise UserError(f"--{name.removesuffix('s')} does not go with {where}.")
    if top_k and not task.ranks:
        raise UserError(f"--top-k does not go with a {config.basics.task} run.")
    if id_column and not data:
        raise UserError("--id-column needs --data.")
    wanted = Wanted(max_new_tokens, top_k)
    if data:
        sources = _sources(config, labelled=False)
        predictions = _load(folder, config).predict_sources(sources, wanted, id_column)
    else:
        rows = [task.row_for(query)]
        predictions = _load(folder, config).predict(rows, wanted)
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


def personalize(
    run: Run,
    data: Annotated[
        str, typer.Option(help="This site's rows. Unset, those of the node that kept RUN.")
    ] = "",
    everyone: Annotated[
        str, typer.Option(metavar="FILE", help="Labelled rows from all sites, to score on too.")
    ] = "",
    alone: Annotated[
        bool, typer.Option(help="For comparison, also train a model without the federation.")
    ] = True,
    output_dir: Annotated[Path | None, typer.Option(help="Unset, RUN/personal.")] = None,
    assignments: Assignments = None,
) -> None:
    """Adapt a run's adapter to one site's rows, and show what the site gained. Sends nothing.

    The result is a run's folder. The same command again goes on where it stopped.

    Example: subspace-fl personalize runs/first --data north.csv
    """
    from subspace_fl.config.run_config import DEFAULTS, split_assignment, with_absolute_paths
    from subspace_fl.data.sources import training_sources

    folder, _ = _open(run, [a for a in assignments or () if split_assignment(a)[0] == "model"])
    changes = dict(map(split_assignment, assignments or ()))
    if fixed := [key for key in changes if key in SET_BY_PERSONALIZE]:
        raise UserError(f"personalize sets {fixed[0]} itself; see subspace-fl personalize --help.")
    if not (data or folder.is_a_nodes):
        raise UserError("This run is not a node's own, so name the site's rows with --data.")
    site = folder.config().replace(output_dir=str(output_dir or folder.path / "personal"))
    if not folder.is_a_nodes:
        site = site.replace(device="auto")
    if data:
        site = site.replace(**{key: DEFAULTS[key] for key in OF_THE_RUNS_DATA}).replace(data=data)
    site = with_absolute_paths(site.replace(**changes), Path.cwd())
    training_sources(site.datasets)  # a missing file is reported before PyTorch is imported
    from subspace_fl import personal

    changes = {key: site.as_dict()[key] for key in changes}
    everyone = str(Path(everyone).expanduser().absolute()) if everyone else ""
    personal.personalize(folder, site, changes, everyone, alone=alone)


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
