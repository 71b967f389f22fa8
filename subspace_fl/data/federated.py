"""A run's data: each client's training rows, and the rows that the result is measured on."""

import hashlib
from functools import cached_property
from pathlib import Path

import numpy as np

from subspace_fl.cache import cached
from subspace_fl.config import Config, items
from subspace_fl.data import holdout, split
from subspace_fl.data.sources import Source, find_sources
from subspace_fl.data.store import Rows, Store, open_store
from subspace_fl.errors import DataError, UserError, listing
from subspace_fl.runs.formats import History
from subspace_fl.tasks.base import Task


def training_sources(config: Config) -> list[Source]:
    return find_sources(config.data, config.data_config, config.data_split)


def evaluation_sources(config: Config) -> list[Source]:
    """Empty if the evaluation rows are to be cut from the training data."""
    if not config.eval_data and not config.eval_split:
        return []
    location, name = config.eval_data or config.data, config.eval_split or "validation"
    sources = find_sources(location, config.data_config, name)
    if location == config.data and config.eval_split and not sources[0].has_splits:
        raise DataError(
            f"eval-split is {name!r}, but {location} has no splits. Set eval-data, or leave both "
            "unset to hold out a part."
        )
    return sources


class FederatedData:
    def __init__(self, config: Config, task: Task, history: History) -> None:
        self._config = config
        sources, legacy = training_sources(config), history.legacy
        eval_sources = evaluation_sources(config)
        self.store = open_store(sources, config, task, grouped=True, legacy=legacy)
        self.labels = items(config.labels) or self.store.found_labels()
        if config.task == "classification" and len(self.labels) < 2:
            raise DataError(f"Classification needs two labels or more, not only {self.labels}.")
        self.rows = self.store.rows(self.labels)

        self.partitioner = config.partitioner
        if self.partitioner == "auto":
            self.partitioner = "dirichlet" if any(self.store.group_names) else "iid"
        self._natural = self.partitioner in ("natural", "files")  # then the groups are the clients

        self.eval_store: Store | None = None
        if eval_sources:
            grouped = config.evaluation == "federated" and self._natural
            self.eval_store = open_store(eval_sources, config, task, grouped=grouped, legacy=legacy)
        if legacy:
            sides = holdout.by_seed(config, self.store, self.eval_store)
        else:
            sides = holdout.by_hash(config, self.store, self.eval_store, history.trained_rows)
        self.notes, self.inherited = sides.notes, history.trained_rows
        self.evaluation = (self.eval_store or self.store).rows(self.labels)[sides.evaluation]
        self.validation = self.rows[sides.validation]
        chosen = split.at_most(sides.train, config.max_train_rows, config.seed, "train")
        self.training = self.rows[chosen]
        self.train_groups = self.store.groups[chosen]

    @property
    def stores(self) -> dict[str, Store]:
        return {"data": self.store} | ({"eval-data": self.eval_store} if self.eval_store else {})

    @property
    def owners(self) -> np.ndarray:
        """The client of each training row."""
        return self._clients[0]

    @cached_property
    def client_names(self) -> dict[int, str]:
        names, only = self._clients[1], self._config.only_client
        if only >= len(names):
            raise UserError(f"only-client is {only}, but clients go up to {len(names) - 1}.")
        return {only: names[only]} if only >= 0 else dict(enumerate(names))

    def training_rows(self, client: int) -> Rows:
        return self.training[self.owners == client]

    def evaluation_rows(self, client: int) -> Rows:
        """The client's own evaluation rows, or else a share that is skewed as its training is."""
        return self.evaluation[self._evaluation_owners == client]

    def client_sizes(self) -> np.ndarray:
        return np.bincount(self.owners)

    def label_mix(self) -> tuple[list[str], np.ndarray]:
        """The labels or, for tasks without, the groups; and each client's count of each."""
        names, kinds = self.labels, self.rows.targets[self.training.indices]
        if not self.labels:
            names = [""] if self._natural else self.store.group_names
            kinds = np.zeros_like(self.train_groups) if self._natural else self.train_groups
        counts = np.zeros((self.owners.max() + 1, len(names)), np.int32)
        np.add.at(counts, (self.owners, kinds), 1)
        return names, counts

    def clients_without_rows(self) -> list[str]:
        """Files or `partition-by` values of which no row is left to train on."""
        names = self.store.group_names if self._natural else []
        return [
            names[group] for group in np.setdiff1d(range(len(names)), self.train_groups).astype(int)
        ]

    def count_strays(self) -> int:
        """How many evaluation rows belong to no client, where clients should have their own."""
        if not self._natural or self._config.evaluation != "federated":
            return 0
        return int(np.isin(self._evaluation_groups, self.train_groups, invert=True).sum())

    @cached_property
    def _evaluation_groups(self) -> np.ndarray:
        """Each evaluation row's group among the training data's, or −1."""
        source = self.evaluation.store
        ours, theirs = self.store.group_names, source.group_names
        if self.partitioner == "files" and self.eval_store:
            ours, theirs = ([name.casefold() for name in _site_names(n)] for n in (ours, theirs))
            if len(theirs) > 1 and (strangers := sorted(set(theirs) - set(ours))):
                raise DataError(
                    f"eval-data has files for {listing(strangers)}, but the clients are "
                    f"{listing(ours)}. Name each evaluation file as its client's training file."
                )
        places = {name: place for place, name in enumerate(ours)}
        groups = np.array([places.get(name, -1) for name in theirs])
        return groups[source.groups[self.evaluation.indices]]

    @cached_property
    def _evaluation_owners(self) -> np.ndarray:
        groups, seed = self._evaluation_groups, self._config.seed
        return split.deal_like(groups, self.train_groups, self.owners, seed)

    @cached_property
    def _clients(self) -> tuple[np.ndarray, list[str]]:
        if not len(self.training):
            raise DataError("No row is left to train on. Add rows, or set eval-data.")
        owners, names = self._partition()
        return (np.zeros_like(owners), ["all"]) if self._config.pooled else (owners, names)

    def _partition(self) -> tuple[np.ndarray, list[str]]:
        config, group_names = self._config, self.store.group_names
        if self._natural:
            present, owners = np.unique(self.train_groups, return_inverse=True)
            names = _site_names(group_names) if self.partitioner == "files" else group_names
            return owners, [names[group] for group in present]
        if self.partitioner == "dirichlet" and not any(group_names):
            raise UserError("partitioner='dirichlet' needs partition-by, the column to skew by.")
        beta = config.dirichlet_beta if self.partitioner == "dirichlet" else None
        settings = config.num_clients, beta, config.min_client_rows, config.seed

        def draw(folder: Path) -> None:
            np.save(folder / "owners.npy", split.draw_owners(self.train_groups, *settings))

        # Cached, so that a simulation's workers need not import flwr-datasets and draw again.
        groups = hashlib.sha256(self.train_groups).hexdigest()
        owners = cached((config.data, settings), groups, draw, lambda f: np.load(f / "owners.npy"))
        return owners, list(map(str, range(config.num_clients)))


def _site_names(files: list[str]) -> list[str]:
    """What tells the files apart: their names, or else their folders, as in north/train.csv."""
    stems = [Path(file.removesuffix(".gz")).stem for file in files]
    folders = [Path(file).parent.name for file in files]
    return next(names for names in (stems, folders, files) if len(set(names)) == len(files))
