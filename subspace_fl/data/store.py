"""Tokenised rows on disk. They are written once, and memory holds only a few numbers a row."""

import hashlib
import json
import os
import weakref
from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, overload

import numpy as np

from subspace_fl.common.cache import cached
from subspace_fl.common.errors import DataError, suggest
from subspace_fl.data.reader import Numbered, Reader
from subspace_fl.data.sources import Source
from subspace_fl.model.forward import Example
from subspace_fl.tasks.base import Task, classes
from subspace_fl.tasks.base.rows import input_hash, text_hash

UNKNOWN = -1  # the target of a row whose label is not one of the run's


@dataclass(frozen=True)
class Rows(Sequence[Example]):
    """Some of a store's rows."""

    store: "Store"
    targets: np.ndarray
    indices: np.ndarray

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
        return Example(*self.store.tokens(index), int(self.targets[index]))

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
        return np.bincount(self.targets[self.indices], minlength=classes)


class Store:
    """`groups` holds each row's place in `group_names`: its `partition-by` value, file or label."""

    def __init__(self, folder: Path, digest: str) -> None:
        self.digest = digest
        self.about: dict[str, Any] = json.loads((folder / "about.json").read_text("utf-8"))
        with np.load(folder / "index.npz") as index:
            self._offsets, self._targets = index["offsets"], index["targets"]
            self.groups: np.ndarray = index["groups"]
            self.hashes: np.ndarray = index["hashes"]
            self.people: np.ndarray = index["people"]  # a hash for each row, or none at all
        self.group_names: list[str] = self.about["groups"]
        self._file = os.open(folder / "tokens.bin", os.O_RDONLY)
        weakref.finalize(self, os.close, self._file)

    def tokens(self, index: int) -> tuple[list[np.ndarray], list[np.ndarray]]:
        """A row's ids and marks. Its record is: how many sequences, their lengths, ids, marks."""
        start, end = self._offsets[index : index + 2]
        # Read, not mapped: mapped pages would count as this process's memory.
        record = np.frombuffer(os.pread(self._file, end - start, start), "<i4")
        count = record[0]
        ends = np.tile(record[1 : 1 + count], 2).cumsum()
        parts = np.split(record[1 + count :], ends[:-1])
        return parts[:count], parts[count:]

    def found_labels(self) -> list[str]:
        if self.about["classes"] or not self.about["labels"]:
            return self.about["classes"]
        counts = np.bincount(self._targets).tolist()
        return classes.discover(dict(zip(self.about["labels"], counts, strict=True)))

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
        numbers = np.array([UNKNOWN if place is None else place for place in places])
        return Rows(self, numbers[targets] if found else targets, np.arange(len(targets)))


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
    reading = reader.task, replace(reader.reading, labels=()), columns, by_file, legacy
    subject = sources, reading, task.tokenizer.name_or_path, task.max_length

    def build(folder: Path) -> None:
        _write(folder, sources, reader, task, by_file, legacy)

    return cached(subject, (content, task.digest()), build, partial(Store, digest=digest))


def _write(
    folder: Path, sources: Sequence[Source], reader: Reader, task: Task, by_file: bool, legacy: bool
) -> None:
    offsets, targets, groups, hashes = array("q", [0]), array("i"), array("i"), array("Q")
    people = array("Q")
    label_codes: dict[str, int] = {}
    first_seen: dict[str, str] = {}
    group_codes: dict[str, int] = {}
    truncated = 0
    with (folder / "tokens.bin").open("wb") as file:
        for source in sources:
            for (number, row, group, person, _), example in encode(source, reader, task):
                target = example.target
                if row.label:
                    target = label_codes.setdefault(row.label.casefold(), len(label_codes))
                    if target == len(first_seen):
                        first_seen[row.label] = f"{source.location}, row {number}"
                    if target >= classes.MAX_CLASSES:
                        raise DataError(
                            f"{source.location} has over {classes.MAX_CLASSES:,} labels, which "
                            "looks like ids or scores and not like classes. Check label-column."
                        )
                    if not reader.group_column:
                        group = (str.casefold if legacy else classes.class_key)(row.label)
                lengths = [len(example.ids), *map(len, example.ids)]
                record = np.concatenate([lengths, *example.ids, *example.marks]).astype("<i4")
                offsets.append(offsets[-1] + file.write(record.tobytes()))
                targets.append(target)
                hashes.append(input_hash(row))
                if person:
                    people.append(text_hash(classes.class_key(person)))
                groups.append(
                    group_codes.setdefault(source.location if by_file else group, len(group_codes))
                )
                truncated += example.truncated
    if not targets:
        raise DataError(f"{sources[0].location} has no usable rows. {reader.first_skipped}".strip())

    names = sorted(group_codes, key=classes.natural_order)
    places = np.argsort([group_codes[name] for name in names]).astype(np.int32)
    index: dict[str, Any] = {"offsets": offsets, "targets": targets, "hashes": hashes}
    np.savez(folder / "index.npz", groups=places[np.asarray(groups)], people=people, **index)
    about = {
        "labels": first_seen,
        "classes": list(reader.classes) if first_seen else [],
        "groups": names,
        "columns": reader.columns,
        "truncated": truncated,
        "skipped": reader.skipped,
        "first-skipped": reader.first_skipped,
    }
    (folder / "about.json").write_text(json.dumps(about), "utf-8")


def encode(source: Source, reader: Reader, task: Task) -> Iterator[tuple[Numbered, Example]]:
    for entries in reader.entries(source):
        try:
            encoded = task.encode([entry.row for entry in entries])
        except DataError:  # again one at a time, to name the row
            for entry in entries:
                try:
                    yield entry, task.encode([entry.row])[0]
                except DataError as error:
                    reader.reject(source, entry.number, error)
        else:
            yield from zip(entries, encoded, strict=True)
