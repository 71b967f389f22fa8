"""A run's data: each client's training rows, and the rows that the result is measured on."""

import hashlib
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from subspace_fl.common.cache import cached
from subspace_fl.common.errors import DataError, UserError, listing
from subspace_fl.config.formats import History
from subspace_fl.config.keys import Datasets, Partitioning, Reading
from subspace_fl.data import holdout, split
from subspace_fl.data.reader import Reader
from subspace_fl.data.sources import Source, find_sources, training_sources
from subspace_fl.data.store import Rows, Store, open_store
from subspace_fl.tasks.base import Task


def evaluation_sources(datasets: Datasets) -> list[Source]:
    """Empty if the evaluation rows are to be cut from the training data."""
    if not datasets.eval_data and not datasets.eval_split:
        return []
    location, name = datasets.eval_data or datasets.data, datasets.eval_split or "validation"
    sources = find_sources(location, datasets.data_config, name)
    if location == datasets.data and datasets.eval_split and not sources[0].has_splits:
        raise DataError(
            f"eval-split is {name!r}, but {location} has no splits. Set eval-data, or leave both "
            "unset to hold out a part."
        )
    return sources


class FederatedData:
    def __init__(
        self,
        datasets: Datasets,
        reading: Reading,
        partitioning: Partitioning,
        task: Task,
        history: History,
        *,
        seed: int,
        scored_by_clients: bool,
        unit_column: str = "",
        sealed: bool = False,
    ) -> None:
        """`sealed` is for a node in a private run. No row may then make it fail, since the server
        would see that, or decide what becomes of another row."""
        self._sealed = sealed
        reading = replace(reading, skip_bad_rows=True) if sealed else reading
        self._datasets, self._partitioning, self._seed = datasets, partitioning, seed
        self._natural = partitioning.partitioner in ("natural", "files")  # groups are the clients
        self._score_own_rows = scored_by_clients and self._natural

        def store(sources: list[Source], *, grouped: bool) -> Store:
            group_column = partitioning.partition_by * grouped
            own = Reader(task.name, reading, group_column=group_column, unit_column=unit_column)
            by_file = grouped and partitioning.partitioner == "files"
            return open_store(sources, own, task, by_file=by_file, legacy=history.legacy)

        eval_sources = evaluation_sources(datasets)
        self.store = store(training_sources(datasets), grouped=True)
        self.labels = list(reading.labels) or ([] if sealed else self.store.found_labels())
        if task.has_classes and len(self.labels) < 2:
            raise DataError(f"The task needs two labels or more, not only {self.labels}.")
        every_row = self.store.rows(self.labels, strict=not sealed)
        self.rows = every_row.labelled()
        self.eval_store = (
            store(eval_sources, grouped=self._score_own_rows) if eval_sources else None
        )

        self.partitioner = partitioning.partitioner
        if self.partitioner == "auto":
            self.partitioner = "dirichlet" if any(self.store.group_names) else "iid"
        if sealed:
            sides = holdout.by_unit(datasets, self.store, self.eval_store)
        elif history.legacy:
            sides = holdout.by_seed(datasets, self.store, self.eval_store, seed)
        else:
            sides = holdout.by_hash(datasets, self.store, self.eval_store, history.trained_rows)
        self.notes, self.inherited = sides.notes, history.trained_rows
        if strangers := len(every_row) - len(self.rows):
            self.notes.append(f"{strangers:,} rows are left out: the run lacks their labels")
        scored = (self.eval_store or self.store).rows(self.labels, strict=not sealed)
        self.evaluation = scored[sides.evaluation].labelled()
        self.validation = every_row[sides.validation]
        trained = split.at_most(sides.train, datasets.max_train_rows, seed, "train")
        self.training = every_row[trained].labelled()
        self.train_groups = self.store.groups[self.training.indices]

    @property
    def stores(self) -> dict[str, Store]:
        return {"data": self.store} | ({"eval-data": self.eval_store} if self.eval_store else {})

    @property
    def owners(self) -> np.ndarray:
        """The client of each training row."""
        return self._clients[0]

    @cached_property
    def client_names(self) -> dict[int, str]:
        names, only = self._clients[1], self._partitioning.only_client
        if only >= len(names):
            raise UserError(f"only-client is {only}, but clients go up to {len(names) - 1}.")
        return {only: names[only]} if only >= 0 else dict(enumerate(names))

    def client_ranks(self) -> dict[int, int]:
        ranks = self._partitioning.client_ranks
        return {client: int(ranks[client % len(ranks)]) for client in self.client_names if ranks}

    def training_rows(self, client: int) -> Rows:
        return self.training[self.owners == client]

    def evaluation_rows(self, client: int) -> Rows:
        """The client's own evaluation rows, or else a share that is skewed as its training is."""
        return self.evaluation if self._sealed else self.evaluation[self._scorers == client]

    def client_sizes(self) -> np.ndarray:
        return np.bincount(self.owners)

    def label_mix(self) -> tuple[list[str], np.ndarray]:
        """The labels or, for tasks without, the groups; and each client's count of each."""
        names, kinds = self.labels, self.rows.targets[self.training.indices]
        if not self.labels:
            names = [""] if self._natural else self.store.group_names
            kinds = np.zeros_like(self.train_groups) if self._natural else self.train_groups
        counts = np.zeros((self.owners.max(initial=0) + 1, len(names)), np.int32)
        np.add.at(counts, (self.owners, kinds), 1)
        return names, counts

    def describe_split(self) -> dict[str, Any]:
        """How many rows of each group each client has, for the report."""
        groups, counts = self.label_mix()
        counts = counts[list(self.client_names)]
        filled = np.column_stack([*counts.nonzero(), counts[counts.nonzero()]]).tolist()
        return {"clients": list(self.client_names.values()), "groups": groups, "counts": filled}

    def clients_without_rows(self) -> list[str]:
        """Files or `partition-by` values of which no row is left to train on."""
        names = self.store.group_names if self._natural else []
        return [
            names[group] for group in np.setdiff1d(range(len(names)), self.train_groups).astype(int)
        ]

    def count_roamers(self) -> int:
        """How many people have training rows at more than one client."""
        pairs = np.unique(np.column_stack([_first_rows(self.training)[1], self.owners]), axis=0)
        return int((np.bincount(pairs[:, 0]) > 1).sum())

    def count_strays(self) -> int:
        """How many evaluation rows belong to no client, where clients should have their own."""
        if not self._score_own_rows:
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
    def _scorers(self) -> np.ndarray:
        """The client of each evaluation row."""
        first, person = _first_rows(self.evaluation)
        groups = self._evaluation_groups[first]
        return split.deal_like(groups, self.train_groups, self.owners, self._seed)[person]

    @cached_property
    def _clients(self) -> tuple[np.ndarray, list[str]]:
        if self._sealed:
            return np.zeros(len(self.training), np.int32), ["0"]
        if not len(self.training):
            raise DataError("No row is left to train on. Add rows, or set eval-data.")
        owners, names = self._partition()
        return (np.zeros_like(owners), ["all"]) if self._partitioning.pooled else (owners, names)

    def _partition(self) -> tuple[np.ndarray, list[str]]:
        wanted, group_names = self._partitioning, self.store.group_names
        if self._natural:
            present, owners = np.unique(self.train_groups, return_inverse=True)
            names = _site_names(group_names) if self.partitioner == "files" else group_names
            return owners, [names[group] for group in present]
        if self.partitioner == "dirichlet" and not any(group_names):
            raise UserError("partitioner='dirichlet' needs partition-by, the column to skew by.")
        beta = wanted.dirichlet_beta if self.partitioner == "dirichlet" else None
        settings = wanted.num_clients, beta, wanted.min_client_rows, self._seed
        first, person = _first_rows(self.training)

        def draw(folder: Path) -> None:
            np.save(folder / "owners.npy", split.draw_owners(self.train_groups[first], *settings))

        # Cached, so that a simulation's workers need not import flwr-datasets and draw again.
        groups = hashlib.sha256(self.train_groups[first]).hexdigest()
        owners = cached(
            (self._datasets.data, settings), groups, draw, lambda f: np.load(f / "owners.npy")
        )
        return owners[person], list(map(str, range(wanted.num_clients)))


def _first_rows(rows: Rows) -> tuple[np.ndarray, np.ndarray]:
    """Each person's first row, with which the others are dealt; and each row's person."""
    return np.unique(rows.people, return_index=True, return_inverse=True)[1:]


def _site_names(files: list[str]) -> list[str]:
    """What tells the files apart: their names, or else their folders, as in north/train.csv."""
    stems = [Path(file.removesuffix(".gz")).stem for file in files]
    folders = [Path(file).parent.name for file in files]
    return next(names for names in (stems, folders, files) if len(set(names)) == len(files))
