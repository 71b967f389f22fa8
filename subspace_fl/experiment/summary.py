"""What the log says about a run's data."""

import numpy as np

from subspace_fl.common.console import log
from subspace_fl.common.errors import UserError, listing
from subspace_fl.data.federated import FederatedData
from subspace_fl.data.store import Store
from subspace_fl.experiment import Recipe
from subspace_fl.tasks.base import classes

CLASSES_SHOWN = 20
DOUBTS_SHOWN = 5


def log_data(recipe: Recipe, data: FederatedData) -> None:
    datasets = recipe.config.datasets
    log_store("data", datasets.data, data.store, recipe.task.max_length)
    if data.eval_store:
        location = datasets.eval_data or f"{datasets.data} ({datasets.eval_split})"
        log_store("eval-data", location, data.eval_store, recipe.task.max_length)
    for note in data.notes:
        log.warning("%10s %s", "", note)
    if data.labels:
        _log_classes(data)
    if recipe.task.has_values:
        log.info("%-10s most lie from %s to %s", "numbers", *recipe.task.loss.label_range)
    if recipe.task.answers.answer_pattern and not recipe.task.answers.max_new_tokens:
        log.warning("%-10s answer-pattern is not used while max-new-tokens is 0", "answers")


def log_clients(recipe: Recipe, data: FederatedData) -> None:
    """Also refuses a split that leaves nothing to score."""
    config = recipe.config
    if not len(data.evaluation) or (
        config.datasets.validation_fraction and not len(data.validation)
    ):
        key = "validation-fraction" if len(data.evaluation) else "eval-fraction"
        raise UserError(
            "There are too few different rows that are not trained on to hold any out. "
            f"Add rows, raise {key}, or set eval-data to other rows."
        )
    sizes = data.client_sizes()
    skew = f", beta {config.partitioning.dirichlet_beta}" if data.partitioner == "dirichlet" else ""
    log.info(
        "%-10s %d (%s%s) with %d to %d training rows; %d evaluation rows",
        *("clients", len(sizes), data.partitioner, skew),
        *(sizes.min(), sizes.max(), len(data.evaluation)),
    )
    if absent := data.clients_without_rows():
        log.warning("%10s no row of %s is left to train on", "", listing(absent))
    if config.privacy.privacy_unit_column and (roamers := data.count_roamers()):
        log.warning("%10s %d people have rows at several clients, and spend ε at each", "", roamers)
    if strays := data.count_strays():
        how = "by their labels" if data.has_one_class else "at random"
        log.warning(
            "%10s %d evaluation rows are no client's own, and are dealt %s", "", strays, how
        )
    if len(data.sources) > 1 and config.partitioning.partitioner == "auto":
        hint = "are pooled and split anew; partitioner=files makes each a client"
        log.warning("%10s the %d files %s", "", len(data.sources), hint)


def _log_classes(data: FederatedData) -> None:
    counts = dict(zip(data.labels, data.rows.class_counts(len(data.labels)).tolist(), strict=True))
    shown = [f"{name!r} {count:,}" for name, count in counts.items()][:CLASSES_SHOWN]
    more = f" and {len(counts) - len(shown)} more" if len(counts) > len(shown) else ""
    log.info("%-10s %d: %s%s", "classes", len(counts), ", ".join(shown), more)
    first_seen = data.store.about["labels"]
    where = dict(
        zip(classes.places(list(first_seen), data.labels), first_seen.values(), strict=True)
    )
    doubts = classes.doubts(counts) if data.has_one_class else {}
    for name, doubt in list(doubts.items())[:DOUBTS_SHOWN]:
        log.warning("%10s suspicious: %r %s (%s)", "", name, doubt, where[data.labels.index(name)])
    if len(doubts) > DOUBTS_SHOWN:
        log.warning("%10s and %d more suspicious classes", "", len(doubts) - DOUBTS_SHOWN)
    if untrained := np.flatnonzero(data.training.class_counts(len(counts)) == 0).tolist():
        names = listing(data.labels[place] for place in untrained)
        log.warning("%10s no row trains %s", "", names)


def log_store(title: str, location: str, store: Store, max_length: int) -> None:
    about = store.about
    columns = ", ".join(f"{name!r} as {role}" for name, role in about["columns"].items())
    log.info("%-10s %s: %s rows; %s", title, location, f"{len(store.groups):,}", columns)
    if about["truncated"]:
        log.info("%10s %d rows are truncated to %d tokens", "", about["truncated"], max_length)
    if long := int((store.windows > 1).sum()):
        log.info("%10s %d rows are divided into windows of %d tokens", "", long, max_length)
    if about["skipped"]:
        log.warning(
            "%10s %d bad rows skipped, such as %s", "", about["skipped"], about["first-skipped"]
        )
