"""A run's data: each client's training rows, and the rows that the result is measured on."""

import hashlib
from functools import cached_property
from pathlib import Path

import numpy as np

from subspace_fl.config import Config, items
from subspace_fl.data import split
from subspace_fl.data.sources import Source, find_sources
from subspace_fl.data.store import Rows, Store, cached, open_store
from subspace_fl.errors import DataError, UserError
from subspace_fl.tasks.base import Task


def training_sources(config: Config) -> list[Source]:
    return find_sources(config.data, config.data_config, config.data_split)


def evaluation_sources(config: Config) -> list[Source]:
    """Empty if the evaluation rows are to be cut from the training data."""
    if not config.eval_data and not config.eval_split:
        return []
    location, name = config.eval_data or config.data, config.eval_split or "validation"
    sources = find_sources(location, config.data_config, name)
    if shared := set(sources) & set(training_sources(config)):
        raise DataError(
            f"{shared.pop().location} is both training and evaluation data. Name another file or "
            "split, or leave eval-data and eval-split unset to hold out a part."
        )
    return sources


class FederatedData:
    def __init__(self, config: Config, task: Task) -> None:
        self._config = config
        self.store = open_store(training_sources(config), config, task, grouped=True)
        self.labels = items(config.labels) or self.store.found_labels()
        if config.task == "classification" and len(self.labels) < 2:
            raise DataError(f"Classification needs two labels or more, not only {self.labels}.")
        self._all = self.store.rows(self.labels)
        groups, seed = self.store.groups, config.seed
        train = np.arange(len(groups))

        self.eval_store: Store | None = None
        if sources := evaluation_sources(config):
            grouped = config.evaluation == "federated" and config.partitioner == "natural"
            self.eval_store = open_store(sources, config, task, grouped=grouped)
            evaluation = self.eval_store.rows(self.labels)
        else:
            train, held = split.hold_out(train, groups, config.eval_fraction, seed, "held out")
            evaluation = self._all[held]
        # The same rows for every seed, so that seeds differ only in their training.
        self.evaluation = evaluation[
            split.at_most(np.arange(len(evaluation)), config.max_eval_rows, "eval")
        ]
        held = train[:0]
        if config.validation_fraction:
            train, held = split.hold_out(
                train, groups, config.validation_fraction, seed, "validation"
            )
        self.validation = self._all[held]
        self._train = split.at_most(train, config.max_train_rows, seed, "train")
        self.train_groups = groups[self._train]

        self.partitioner = config.partitioner
        if self.partitioner == "auto":
            self.partitioner = "dirichlet" if any(self.store.group_names) else "iid"
        self.owners, names = self._partition()
        if config.pooled:
            self.owners, names = np.zeros_like(self.owners), ["all"]
        self.client_names = dict(enumerate(names))
        if config.only_client >= len(names):
            raise UserError(
                f"only-client is {config.only_client}, but clients go up to {len(names) - 1}."
            )
        if config.only_client >= 0:
            self.client_names = {config.only_client: names[config.only_client]}

    @property
    def stores(self) -> dict[str, Store]:
        return {"data": self.store} | ({"eval-data": self.eval_store} if self.eval_store else {})

    def training_rows(self, client: int) -> Rows:
        return self._all[self._train[self.owners == client]]

    def evaluation_rows(self, client: int) -> Rows:
        """The client's share of the evaluation rows, which is skewed as its training rows are."""
        return self.evaluation[np.flatnonzero(self._evaluation_owners == client)]

    def client_sizes(self) -> np.ndarray:
        return np.bincount(self.owners)

    def label_mix(self) -> tuple[list[str], np.ndarray]:
        """The labels or, for tasks without, the groups; and each client's count of each."""
        names, kinds = self.labels, self._all.targets[self._train]
        if not self.labels:
            natural = self.partitioner in ("natural", "files")  # then the groups are the clients
            names = [""] if natural else self.store.group_names
            kinds = np.zeros_like(self.train_groups) if natural else self.train_groups
        counts = np.zeros((self.owners.max() + 1, len(names)), np.int32)
        np.add.at(counts, (self.owners, kinds), 1)
        return names, counts

    @cached_property
    def _evaluation_owners(self) -> np.ndarray:
        source = self.eval_store or self.store
        places = {name: place for place, name in enumerate(self.store.group_names)}
        groups = np.array([places.get(name, -1) for name in source.group_names])
        groups = groups[source.groups[self.evaluation.indices]]
        return split.deal_like(groups, self.train_groups, self.owners, self._config.seed)

    def _partition(self) -> tuple[np.ndarray, list[str]]:
        config, group_names = self._config, self.store.group_names
        if self.partitioner in ("natural", "files"):
            present, owners = np.unique(self.train_groups, return_inverse=True)
            names = [group_names[group] for group in present]
            stems = [Path(name).stem for name in names]
            short = self.partitioner == "files" and len(set(stems)) == len(stems)
            return owners, stems if short else names
        if self.partitioner == "dirichlet" and not any(group_names):
            raise UserError("partitioner='dirichlet' needs partition-by, the column to skew by.")
        beta = config.dirichlet_beta if self.partitioner == "dirichlet" else None
        settings = config.num_clients, beta, config.min_client_rows, config.seed

        def draw(folder: Path) -> None:
            np.save(folder / "owners.npy", split.draw_owners(self.train_groups, *settings))

        # Cached, so that a simulation's workers need not import flwr-datasets and draw again.
        key = settings, hashlib.sha256(self.train_groups).hexdigest()
        return np.load(cached(key, draw) / "owners.npy"), list(map(str, range(config.num_clients)))
