"""From a config to the task, the data and the model. Cheap checks come before slow imports."""

import json
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from subspace_fl import classes
from subspace_fl.config import Config, items
from subspace_fl.console import log
from subspace_fl.errors import UserError, listing
from subspace_fl.runs.folder import RunFolder
from subspace_fl.runs.formats import History

if TYPE_CHECKING:
    from subspace_fl.data.federated import FederatedData
    from subspace_fl.data.store import Store
    from subspace_fl.tasks.base import Task
    from subspace_fl.training.model import LoraModel
    from subspace_fl.training.pretrained import ModelSpec


CLASSES_SHOWN = 20
DOUBTS_SHOWN = 5


@dataclass(frozen=True)
class Experiment:
    config: Config  # with the task, the labels and the length as they were found
    task: "Task"
    data: "FederatedData"


def prepare(config: Config, history: History | None = None) -> Experiment:
    from subspace_fl.data.reader import Reader
    from subspace_fl.data.sources import find_sources

    first = find_sources(config.data, config.data_config, config.data_split)[0]
    config = config.with_task(Reader(config).task_of(first))
    history = history or History()
    task = task_for(config, legacy=history.legacy)

    from subspace_fl.data.federated import FederatedData

    data = FederatedData(config, task, history)
    labels = json.dumps(data.labels, ensure_ascii=False) if data.labels else ""
    return Experiment(config.replace(labels=labels, max_length=task.max_length), task, data)


@lru_cache(maxsize=1)
def prepare_once(config: Config, run_id: str) -> Experiment:
    """A client is asked many times in one run. Between runs, its files may have changed."""
    return prepare(config, RunFolder(Path(config.output_dir)).history())


def task_for(config: Config, *, legacy: bool = False) -> "Task":
    from subspace_fl.tasks import TASKS
    from subspace_fl.tasks.classification import separating_pairs
    from subspace_fl.training.checkpoint import open_checkpoint

    if config.labels and config.task != "classification":
        raise UserError(f"labels is set, but the task is {config.task}, which has no classes.")
    checkpoint = open_checkpoint(config.model)
    checkpoint.model_class(config.task)  # fails now if the model cannot do the task
    max_length = checkpoint.max_length(config.max_length)
    tokenizer = checkpoint.tokenizer
    if config.task == "classification" and checkpoint.causal and not legacy:
        tokenizer = separating_pairs(tokenizer)
    stop_ids = checkpoint.stop_ids if config.task == "instruction" else ()
    return TASKS[config.task](tokenizer, max_length, checkpoint.causal, stop_ids)


def model_spec(config: Config, *, legacy: bool = False) -> "ModelSpec":
    from subspace_fl.training.pretrained import ModelSpec

    targets = tuple(items(config.target_modules))
    return config.build(
        ModelSpec, num_labels=len(items(config.labels)), target_modules=targets, every_layer=legacy
    )


def model_for(config: Config, *, legacy: bool = False) -> "LoraModel":
    from subspace_fl.training.model import load_model

    return load_model(model_spec(config, legacy=legacy))


def log_data(experiment: Experiment) -> None:
    config, data = experiment.config, experiment.data
    for key, store in data.stores.items():
        log_store(
            key, config.as_dict()[key] or f"{config.data} ({config.eval_split})", store, config
        )
    for note in data.notes:
        log.warning("%10s %s", "", note)
    if data.labels:
        _log_classes(data)


def log_clients(experiment: Experiment) -> None:
    """Also refuses a split that leaves nothing to score."""
    config, data = experiment.config, experiment.data
    if not len(data.evaluation) or (config.validation_fraction and not len(data.validation)):
        key = "validation-fraction" if len(data.evaluation) else "eval-fraction"
        raise UserError(
            "There are too few different rows that are not trained on to hold any out. "
            f"Add rows, raise {key}, or set eval-data to other rows."
        )
    sizes = data.client_sizes()
    skew = f", beta {config.dirichlet_beta}" if data.partitioner == "dirichlet" else ""
    log.info(
        "%-10s %d (%s%s) with %d to %d training rows; %d evaluation rows",
        *("clients", len(sizes), data.partitioner, skew),
        *(sizes.min(), sizes.max(), len(data.evaluation)),
    )
    if absent := data.clients_without_rows():
        log.warning("%10s no row of %s is left to train on", "", listing(absent))
    if strays := data.count_strays():
        log.warning(
            "%10s %d evaluation rows are no client's own, and are dealt at random", "", strays
        )


def _log_classes(data: "FederatedData") -> None:
    counts = dict(zip(data.labels, data.rows.class_counts(len(data.labels)).tolist(), strict=True))
    shown = [f"{name!r} {count:,}" for name, count in counts.items()][:CLASSES_SHOWN]
    more = f" and {len(counts) - len(shown)} more" if len(counts) > len(shown) else ""
    log.info("%-10s %d: %s%s", "classes", len(counts), ", ".join(shown), more)
    first_seen = data.store.about["labels"]
    where = dict(
        zip(classes.places(list(first_seen), data.labels), first_seen.values(), strict=True)
    )
    doubts = classes.doubts(counts)
    for name, doubt in list(doubts.items())[:DOUBTS_SHOWN]:
        log.warning("%10s suspicious: %r %s (%s)", "", name, doubt, where[data.labels.index(name)])
    if len(doubts) > DOUBTS_SHOWN:
        log.warning("%10s and %d more suspicious classes", "", len(doubts) - DOUBTS_SHOWN)
    if untrained := np.flatnonzero(data.training.class_counts(len(counts)) == 0).tolist():
        names = listing(data.labels[place] for place in untrained)
        log.warning("%10s no row trains %s", "", names)


def log_store(title: str, location: str, store: "Store", config: Config) -> None:
    about = store.about
    columns = ", ".join(f"{name!r} as {role}" for name, role in about["columns"].items())
    log.info("%-10s %s: %s rows; %s", title, location, f"{len(store.groups):,}", columns)
    if about["truncated"]:
        log.info(
            "%10s %d rows are truncated to %d tokens", "", about["truncated"], config.max_length
        )
    if about["skipped"]:
        log.warning(
            "%10s %d bad rows skipped, such as %s", "", about["skipped"], about["first-skipped"]
        )
