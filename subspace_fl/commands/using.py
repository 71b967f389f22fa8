"""`evaluate`, `predict` and `export`."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from subspace_fl.commands import Assignments
from subspace_fl.console import show_log
from subspace_fl.errors import UserError, listing

if TYPE_CHECKING:
    from subspace_fl.config import Config
    from subspace_fl.data.sources import Source
    from subspace_fl.runs.folder import RunFolder
    from subspace_fl.runs.serving import TrainedRun

Run = Annotated[Path, typer.Argument(metavar="RUN", help="A run's folder.")]
DATA_HELP = "A file, a folder or a Hub id, read as in training."
SETTABLE = (
    *("model", "device", "precision", "quantize", "fast-path", "max-tokens-per-pass", "max-length"),
    *("data-config", "data-split", "encoding", "skip-bad-rows", "answer-format"),
)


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
    from subspace_fl.paths import DATA_SUFFIXES

    if bool(text.strip()) == bool(data):
        raise UserError("Give either a text or --data FILE.")
    folder, config = _open(run, assignments, data)
    if text.lower().endswith(DATA_SUFFIXES) and " " not in text:
        raise UserError(f"To predict for the rows of a file, write --data {text}")
    choices = [entry for entry in choice or () if entry.strip()]
    if text and (len(choices) < 2 if config.task == "multiple-choice" else choices):
        raise UserError("Multiple choice needs --choice at least twice, and other tasks take none.")
    if system and (data or config.task != "instruction"):
        raise UserError(
            "--system goes with one text for an instruction run. A file has its column."
        )
    if data:
        sources = _sources(config, labelled=False)
        predictions = _load(folder, config).predict_sources(sources, max_new_tokens)
    else:
        predictions = iter(
            [_load(folder, config).predict_text(text, pair, choices, system, max_new_tokens)]
        )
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
    plain = config.replace(fast_path=False, quantize=False, model_dropout=True)
    _load(folder, plain).export(target.absolute(), as_quantized=config.quantize)
    print(target.absolute())


def _open(run: Path, assignments: list[str] | None, data: str = "") -> "tuple[RunFolder, Config]":
    from subspace_fl import paths
    from subspace_fl.config import parse, split_assignment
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
    local["data-split"] = trained.eval_split or "validation"
    config = parse(trained.as_dict() | local | changes | ({"data": data} if data else {}))
    for key in changes:
        if key not in SETTABLE and not key.endswith("-column"):
            raise UserError(
                f"{key} is fixed by the run. Here, set a column or {listing(SETTABLE)}."
            )
    config = paths.resolve(config, Path.cwd())
    if Path(config.model).is_absolute() and not Path(config.model).is_dir():
        raise UserError(f"The base model is not at {config.model}. Add --set model=FOLDER.")
    return folder, config


def _sources(config: "Config", *, labelled: bool) -> "list[Source]":
    from subspace_fl.data.reader import Reader
    from subspace_fl.data.sources import find_sources

    sources = find_sources(config.data, config.data_config, config.data_split)
    Reader(config, labelled=labelled).task_of(sources[0])
    return sources


def _load(folder: "RunFolder", config: "Config") -> "TrainedRun":
    from subspace_fl.runs.serving import TrainedRun

    return TrainedRun(folder, config)
