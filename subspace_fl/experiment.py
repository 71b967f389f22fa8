"""From a config to the task, the data and the model. Cheap checks come before slow imports."""

import json
from dataclasses import dataclass
from functools import lru_cache
from typing import TYPE_CHECKING

from subspace_fl.config import Config, items
from subspace_fl.console import log
from subspace_fl.errors import UserError

if TYPE_CHECKING:
    from subspace_fl.data.federated import FederatedData
    from subspace_fl.data.store import Store
    from subspace_fl.tasks.base import Task
    from subspace_fl.training.model import LoraModel
    from subspace_fl.training.pretrained import ModelSpec


@dataclass(frozen=True)
class Experiment:
    config: Config  # with the task, the labels and the length as they were found
    task: "Task"
    data: "FederatedData"


def prepare(config: Config) -> Experiment:
    from subspace_fl.data.reader import Reader
    from subspace_fl.data.sources import find_sources

    first = find_sources(config.data, config.data_config, config.data_split)[0]
    config = config.with_task(Reader(config).task_of(first))
    task = task_for(config)

    from subspace_fl.data.federated import FederatedData

    data = FederatedData(config, task)
    labels = json.dumps(data.labels, ensure_ascii=False) if data.labels else ""
    return Experiment(config.replace(labels=labels, max_length=task.max_length), task, data)


@lru_cache(maxsize=1)
def prepare_once(config: Config, run_id: str) -> Experiment:
    """A client is asked many times in one run. Between runs, its files may have changed."""
    return prepare(config)


def task_for(config: Config) -> "Task":
    from subspace_fl.tasks import TASKS
    from subspace_fl.training.checkpoint import open_checkpoint

    if config.labels and config.task != "classification":
        raise UserError(f"labels is set, but the task is {config.task}, which has no classes.")
    checkpoint = open_checkpoint(config.model)
    checkpoint.model_class(config.task)  # fails now if the model cannot do the task
    max_length = checkpoint.max_length(config.max_length)
    return TASKS[config.task](checkpoint.tokenizer, max_length, checkpoint.causal)


def model_spec(config: Config) -> "ModelSpec":
    from subspace_fl.training.pretrained import ModelSpec

    targets = tuple(items(config.target_modules))
    return config.build(ModelSpec, num_labels=len(items(config.labels)), target_modules=targets)


def model_for(config: Config) -> "LoraModel":
    from subspace_fl.training.model import load_model

    return load_model(model_spec(config))


def log_data(experiment: Experiment) -> None:
    config, data = experiment.config, experiment.data
    for key, store in data.stores.items():
        log_store(
            key, config.as_dict()[key] or f"{config.data} ({config.eval_split})", store, config
        )
    sizes = data.client_sizes()
    skew = f", beta {config.dirichlet_beta}" if data.partitioner == "dirichlet" else ""
    log.info(
        "%-10s %d (%s%s) with %d to %d training rows; %d evaluation rows",
        *("clients", len(sizes), data.partitioner, skew),
        *(sizes.min(), sizes.max(), len(data.evaluation)),
    )
    if not len(data.evaluation):
        raise UserError("There are too few rows to hold any out. Add rows, or set eval-data.")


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
