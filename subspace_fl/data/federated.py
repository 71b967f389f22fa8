"""A run's data: each client's training rows, and the rows that the result is measured on."""

import hashlib
import math
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from subspace_fl.common.cache import cached
from subspace_fl.common.errors import DataError, UserError, listing
from subspace_fl.config.formats import History
from subspace_fl.config.keys import Datasets, Partitioning, Reading
from subspace_fl.data import holdout, site_columns, split
from subspace_fl.data.reader import Reader
from subspace_fl.data.sources import Source, evaluation_sources, training_sources
from subspace_fl.data.store import Rows, Store, open_store
from subspace_fl.tasks.base import Task, classes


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
        add_classes: bool = False,
        sealed: bool = False,
    ) -> None:
        """`sealed` is for a node in a private run. No row may then make it fail, since the server
        would see that, or decide what becomes of another row."""
        self._sealed = sealed
        reading = replace(reading, skip_bad_rows=True) if sealed else reading
        self._datasets, self._partitioning, self._seed = datasets, partitioning, seed
        self._natural = partitioning.partitioner in ("natural", "files")  # groups are the clients
        self._must_own_rows = scored_by_clients and self._natural

        def store(sources: list[Source], *, needs_group: bool) -> Store:
            own = Reader(
                *(task.name, reading),
                group_column=partitioning.partition_by,
                needs_group=needs_group,
                unit_column=unit_column,
                sealed=sealed,
            )
            by_file = partitioning.partitioner == "files"
            return open_store(sources, own, task, by_file=by_file, legacy=history.legacy)

        self.sources, eval_sources = training_sources(datasets), evaluation_sources(datasets)
        site_columns.check(reading, self.sources, eval_sources)
        self.store = store(self.sources, needs_group=True)
        self.labels = list(reading.labels) or ([] if sealed else self.store.found_labels())
        if add_classes and reading.labels:
            found = self.store.found_labels()
            places = classes.places(found, self.labels)
            self.labels += [name for name, at in zip(found, places, strict=True) if at is None]
        if task.has_classes and len(self.labels) < 2:
            raise DataError(f"The task needs two labels or more, not only {self.labels}.")
        every_row = self.store.rows(self.labels, strict=not sealed)
        self.rows = every_row.labelled()
        self.eval_store = (
            store(eval_sources, needs_group=self._must_own_rows) if eval_sources else None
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
    def has_one_class(self) -> bool:
        """For each row."""
        return bool(self.labels) and not self.store.has_tags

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
        if self._sealed or self._partitioning.pooled:
            return self.evaluation
        return self.evaluation[self.evaluation_sites[0] == client]

    @cached_property
    def evaluation_sites(self) -> tuple[np.ndarray, list[str]]:
        """The client of each evaluation row, as if none were pooled; and the clients' names."""
        return self._deal(self.evaluation, self._evaluation_groups), self._partition[1]

    @cached_property
    def validation_rows(self) -> Rows:
        """A client that trains alone is tuned on its own share."""
        rows, only = self.validation, self._partitioning.only_client
        return rows if only < 0 else rows[self._deal(rows, self.store.groups[rows.indices]) == only]

    def client_sizes(self) -> np.ndarray:
        return np.bincount(self.owners)

    def client_examples(self) -> np.ndarray:
        return np.bincount(self.owners, self.training.sizes).astype(int)

    def value_range(self) -> list[float]:
        """Two standard deviations around the training rows' mean."""
        values = self.training.values[self.training.indices]
        if not len(values) or values.min() == values.max():
            raise DataError("Regression needs training rows with two different numbers or more.")
        digits = 3 - math.floor(math.log10(values.std()))
        return [round(float(values.mean() + side * values.std()), digits) for side in (-2, 2)]

    def label_mix(self) -> tuple[list[str], np.ndarray]:
        """The labels or, for tasks without, the groups; and each client's count of each."""
        names, kinds = self.labels, self.rows.targets[self.training.indices]
        if not self.has_one_class:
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
        if not self._natural:
            return 0
        return int(np.isin(self._evaluation_groups, self.train_groups, invert=True).sum())

    @cached_property
    def _evaluation_groups(self) -> np.ndarray:
        """Each evaluation row's group among the training data's, or −1."""
        source = self.evaluation.store
        ours, theirs = self.store.group_names, source.group_names
        if self.partitioner == "files" and self.eval_store:
            ours, theirs = ([name.casefold() for name in _site_names(n)] for n in (ours, theirs))
            strangers = sorted(set(theirs) - set(ours))
            if self._must_own_rows and len(theirs) > 1 and strangers:
                raise DataError(
                    f"eval-data has files for {listing(strangers)}, but the clients are "
                    f"{listing(ours)}. Name each evaluation file as its client's training file."
                )
        places = {name: place for place, name in enumerate(ours)}
        groups = np.array([places.get(name, -1) for name in theirs])
        return groups[source.groups[self.evaluation.indices]]

    def _deal(self, rows: Rows, groups: np.ndarray) -> np.ndarray:
        """Each client gets its own rows, or else a share that is skewed as its training is."""
        owners, (first, person) = self._partition[0], _first_rows(rows)
        dealt = split.deal_like(groups[first], self.train_groups, owners, self._seed)
        if self.has_one_class and (strays := groups[first] < 0).any():
            ours, theirs = (some.targets[some.indices] for some in (self.training, rows))
            dealt[strays] = split.deal_like(theirs[first][strays], ours, owners, self._seed)
        return dealt[person]

    @cached_property
    def _clients(self) -> tuple[np.ndarray, list[str]]:
        if self._sealed:
            return np.zeros(len(self.training), np.int32), ["0"]
        owners, names = self._partition
        return (np.zeros_like(owners), ["all"]) if self._partitioning.pooled else (owners, names)

    @cached_property
    def _partition(self) -> tuple[np.ndarray, list[str]]:
        if not len(self.training):
            raise DataError("No row is left to train on. Add rows, or set eval-data.")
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
    stems, folders = zip(*map(site_columns.names_of, files), strict=True)
    return next(list(names) for names in (stems, folders, files) if len(set(names)) == len(files))
