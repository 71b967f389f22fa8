"""Tokenising sources into the files that a `Store` reads."""

import json
import math
from array import array
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from subspace_fl.common.errors import DataError
from subspace_fl.data import groups
from subspace_fl.data.reader import Numbered, Reader
from subspace_fl.data.sources import Source
from subspace_fl.model.forward import Example
from subspace_fl.tasks.base import Task, classes
from subspace_fl.tasks.base.rows import input_hash, text_hash

# What memory holds of the rows. `tagged` has pairs of a row and one of its classes.
INDEX = {"offsets": "q", "targets": "i", "groups": "i", "hashes": "Q", "people": "Q"}
INDEX |= {"values": "d", "windows": "i", "tagged": "i"}


def pack(example: Example) -> bytes:
    """A row's record: how many sequences it has, their lengths, ids, marks, and its tags."""
    lengths = [len(example.ids), *map(len, example.ids)]
    parts: list[Any] = [lengths, *example.ids, *example.marks, example.tags]
    return np.concatenate(parts).astype("<i4").tobytes()


def unpack(content: bytes) -> Example:
    record = np.frombuffer(content, "<i4")
    count = record[0]
    *parts, tags = np.split(record[1 + count :], np.tile(record[1 : 1 + count], 2).cumsum())
    return Example(parts[:count], parts[count:], tags=tags)


class StoreWriter:
    """With `legacy`, the groups are those of a run of format 1 or 2."""

    def __init__(self, reader: Reader, task: Task, *, by_file: bool, legacy: bool) -> None:
        self._reader, self._task, self._by_file = reader, task, by_file
        self._class_key = str.casefold if legacy else classes.class_key
        self._index: dict[str, Any] = {name: array(kind) for name, kind in INDEX.items()}
        self._index["offsets"].append(0)
        self._label_codes: dict[str, int] = {}
        self._first_seen: dict[str, str] = {}
        self._group_codes: dict[str, int] = {}
        self._truncated = 0

    def write(self, sources: Sequence[Source], folder: Path) -> None:
        reader = self._reader
        with (folder / "tokens.bin").open("w+b") as file:
            for source in sources:
                first = len(self._index["values"])
                for entry, example in encode(source, reader, self._task):
                    self._add(file, source, entry, example)
                if not reader.sealed and _ends_in_total(self._index["values"][first:]):
                    raise DataError(
                        f"{source.location}, row {entry.number}: its number is the total of the "
                        "rows above. Remove it."
                    )
            if not self._index["targets"]:
                problem = f"{sources[0].location} has no usable rows. {reader.first_skipped}"
                raise DataError(problem.strip())
            self._index["groups"], names = self._groups(file)
        np.savez(folder / "index.npz", **self._index)
        about = {
            "labels": self._first_seen,
            "classes": list(reader.classes) if self._task.has_classes else [],
            "has-tags": self._task.has_tags,
            "groups": names,
            "columns": reader.columns,
            "truncated": self._truncated,
            "skipped": reader.skipped,
            "first-skipped": reader.first_skipped,
        }
        (folder / "about.json").write_text(json.dumps(about), "utf-8")

    def _add(self, file: BinaryIO, source: Source, entry: Numbered, example: Example) -> None:
        task, index = self._task, self._index
        names = task.classes_in(entry.row)
        codes = [self._code(name, source, entry.number) for name in names]
        if task.has_tags:
            example = example._replace(tags=np.array(codes, int)[example.tags])
            for code in sorted(set(codes)):
                index["tagged"].extend((len(index["targets"]), code))
        elif codes:
            example = example._replace(target=codes[0])

        if self._by_file or self._reader.group_column:
            group = source.location if self._by_file else entry.group
        else:
            has_one_class = names and not task.has_tags
            group = self._class_key(names[0]) if has_one_class else task.group_of(entry.row)
        index["groups"].append(self._group_codes.setdefault(group, len(self._group_codes)))
        index["offsets"].append(index["offsets"][-1] + file.write(pack(example)))
        index["targets"].append(example.target)
        index["hashes"].append(input_hash(entry.row))
        if entry.person:
            index["people"].append(person_hash(entry.person))
        if task.has_values:
            index["values"].append(example.value)
        if task.windowed:
            index["windows"].append(len(example.ids))
        self._truncated += example.truncated

    def _code(self, label: str, source: Source, number: int) -> int:
        code = self._label_codes.setdefault(label.casefold(), len(self._label_codes))
        if code == len(self._first_seen):
            self._first_seen[label] = f"{source.location}, row {number}"
        if code >= classes.MAX_CLASSES:
            raise DataError(
                f"{source.location} has over {classes.MAX_CLASSES:,} labels, which "
                "looks like ids or scores and not like classes. Check label-column."
            )
        return code

    def _groups(self, file: BinaryIO) -> groups.Groups:
        index, reader = self._index, self._reader
        is_settled = self._by_file or reader.group_column or reader.sealed
        if is_settled or self._task.skew_by == "group":
            names = sorted(self._group_codes, key=classes.natural_order)
            places = np.argsort([self._group_codes[name] for name in names]).astype(np.int32)
            return places[np.asarray(index["groups"])], names
        if self._task.skew_by == "value":
            return groups.by_value(np.asarray(index["values"]))

        def tokens(row: int) -> np.ndarray:
            start = file.seek(index["offsets"][row])
            return unpack(file.read(index["offsets"][row + 1] - start)).ids[0]

        return groups.by_topic(np.asarray(index["hashes"]), tokens, self._task.tokenizer)


def _ends_in_total(values: Sequence[float]) -> bool:
    """A spreadsheet's last row would outweigh all the others."""
    stands_out = len(values) > 3 and abs(values[-1]) > max(map(abs, values[:-1]))
    return stands_out and math.isclose(values[-1], math.fsum(values[:-1]), rel_tol=1e-3)


def person_hash(person: str) -> int:
    return text_hash(classes.class_key(person))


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
