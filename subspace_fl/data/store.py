"""Tokenised rows on disk. They are written once, and memory holds only a few numbers a row."""

import hashlib
import json
import os
import weakref
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, overload

import numpy as np

from subspace_fl.common.cache import cached
from subspace_fl.common.errors import DataError, suggest
from subspace_fl.data.reader import Reader
from subspace_fl.data.sources import Source
from subspace_fl.data.store_writer import StoreWriter, unpack
from subspace_fl.model.forward import Example
from subspace_fl.tasks.base import Task, classes

UNKNOWN = -1  # the target of a row whose label is not one of the run's


@dataclass(frozen=True)
class Rows(Sequence[Example]):
    """Some of a store's rows."""

    store: "Store"
    targets: np.ndarray
    indices: np.ndarray
    classes: np.ndarray  # the run's number for each of the store's labels
    values: np.ndarray  # for each of the store's rows, or for none

    def __len__(self) -> int:
        return len(self.indices)

    @overload
    def __getitem__(self, position: int) -> Example: ...
    @overload
    def __getitem__(self, position: slice | np.ndarray) -> "Rows": ...
    def __getitem__(self, position: int | slice | np.ndarray) -> "Example | Rows":
        if isinstance(position, slice | np.ndarray):
            return replace(self, indices=self.indices[position])
        index = self.indices[position]
        ids, marks, _, _, tags, _ = self.store.read(index)
        value = float(self.values[index]) if len(self.values) else 0.0
        return Example(ids, marks, int(self.targets[index]), False, self.classes[tags], value)

    @property
    def hashes(self) -> np.ndarray:
        return self.store.hashes[self.indices]

    @property
    def people(self) -> np.ndarray:
        """A number for each row's person. Without `privacy-unit-column`, each row is its own."""
        return self.store.people[self.indices] if len(self.store.people) else self.indices

    def units(self) -> Sequence[np.ndarray]:
        """The positions of each person's rows."""
        order = np.argsort(people := self.people, kind="stable")
        return np.split(order, np.unique(people[order], return_index=True)[1])[1:]

    def labelled(self) -> "Rows":
        return self[self.targets[self.indices] != UNKNOWN]

    def class_counts(self, classes: int) -> np.ndarray:
        """How many rows have each class."""
        found = self.targets[self.indices] if classes else self.indices[:0]
        if self.store.has_tags:
            rows, codes = self.store.tagged
            found = self.classes[codes[np.isin(rows, self.indices)]]
        return np.bincount(found[found != UNKNOWN], minlength=classes)

    @property
    def sizes(self) -> np.ndarray:
        """How many examples each row is in training: one, or else its windows."""
        windows = self.store.windows
        return windows[self.indices] if len(windows) else np.ones(len(self), int)

    def examples(self, task: Task) -> Sequence[Example]:
        return Windows(self, task) if task.windowed else self


class Windows(Sequence[Example]):
    """Without these, a few long documents would be a few steps of training."""

    def __init__(self, rows: Rows, task: Task) -> None:
        self._rows, self._task = rows, task
        self._starts = np.cumsum([0, *rows.sizes])

    def __len__(self) -> int:
        return int(self._starts[-1])

    def __getitem__(self, position: Any) -> Any:
        row = int(np.searchsorted(self._starts, position, "right")) - 1
        return self._task.pieces(self._rows[row])[position - self._starts[row]]


class Store:
    """`groups` holds each row's place in `group_names`: its `partition-by` value, file or label."""

    def __init__(self, folder: Path, digest: str) -> None:
        self.digest, self.name = digest, folder.name  # of the sources, and of their tokens
        self.about: dict[str, Any] = json.loads((folder / "about.json").read_text("utf-8"))
        with np.load(folder / "index.npz") as index:
            self._offsets, self._targets = index["offsets"], index["targets"]
            self.groups: np.ndarray = index["groups"]
            self.hashes: np.ndarray = index["hashes"]
            self.people: np.ndarray = index["people"]  # a hash for each row, or none at all
            self._values, self.windows = index["values"], index["windows"]  # likewise
            self.tagged: np.ndarray = index["tagged"].reshape(-1, 2).T
        self.has_tags: bool = self.about["has-tags"]
        self.group_names: list[str] = self.about["groups"]
        self._file = os.open(folder / "tokens.bin", os.O_RDONLY)
        weakref.finalize(self, os.close, self._file)

    def read(self, index: int) -> Example:
        start, end = self._offsets[index : index + 2]
        # Read, not mapped: mapped pages would count as this process's memory.
        return unpack(os.pread(self._file, end - start, start))

    def found_labels(self) -> list[str]:
        if self.about["classes"] or not self.about["labels"]:
            return self.about["classes"]
        counts = np.bincount(self.tagged[1] if self.has_tags else self._targets).tolist()
        found = dict(zip(self.about["labels"], counts, strict=True))
        return classes.discover(found, in_lists=self.has_tags)

    def rows(self, labels: Sequence[str], *, strict: bool = True) -> Rows:
        """All rows. Classes are numbered by their place in `labels`."""
        targets, found = self._targets, self.about["labels"]
        places = classes.places(list(found), labels)
        if strict and None in places:
            label = list(found)[places.index(None)]
            raise DataError(
                f"{found[label]}: the label {label!r} is not one of the run's {len(labels)} "
                f"labels. {suggest(label, labels)}"
            )
        numbers = np.array([UNKNOWN if place is None else place for place in places], int)
        targets = numbers[targets] if found and not self.has_tags else targets
        return Rows(self, targets, np.arange(len(targets)), numbers, self._values)


def open_store(
    sources: Sequence[Source],
    reader: Reader,
    task: Task,
    *,
    by_file: bool = False,
    legacy: bool = False,
) -> Store:
    """With `legacy`, the digest and the groups are those of a run of format 1 or 2."""
    content = [source.digest() for source in sources]
    recorded = [source.format_2_digest() for source in sources] if legacy else content
    digest = hashlib.sha256("".join(recorded).encode()).hexdigest()
    columns = reader.group_column, reader.needs_group, reader.unit_column
    kept = reader.reading if reader.sealed else replace(reader.reading, labels=())
    reading = reader.task, kept, columns, by_file, legacy, reader.sealed
    subject = sources, reading, task.tokenizer.name_or_path, task.max_length

    build = partial(StoreWriter(reader, task, by_file=by_file, legacy=legacy).write, sources)
    return cached(subject, (content, task.digest()), build, partial(Store, digest=digest))
