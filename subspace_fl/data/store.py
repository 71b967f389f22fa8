"""Tokenised rows on disk. They are written once, and memory holds only a few numbers a row."""

import hashlib
import json
import tempfile
from array import array
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, overload

import numpy as np

from subspace_fl import paths
from subspace_fl.config import Config
from subspace_fl.data.reader import Entry, Reader
from subspace_fl.data.sources import Source
from subspace_fl.errors import DataError, suggest
from subspace_fl.rows import LabelledText
from subspace_fl.tasks.base import Example, Task
from subspace_fl.training.fingerprint import vocabulary_digest

MAX_LABELS = 10_000


@dataclass(frozen=True)
class Rows(Sequence[Example]):
    """Some of a store's rows. A record is: how many sequences, their lengths, their ids, marks."""

    file: Path
    offsets: np.ndarray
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
        # Read, not mapped: mapped pages would count as this process's memory.
        with self.file.open("rb", buffering=0) as file:
            file.seek(self.offsets[index])
            record = np.frombuffer(file.read(self.offsets[index + 1] - self.offsets[index]), "<i4")
        count = record[0]
        ends = np.tile(record[1 : 1 + count], 2).cumsum()
        parts = np.split(record[1 + count :], ends[:-1])
        return Example(parts[:count], parts[count:], int(self.targets[index]))

    def class_counts(self, classes: int) -> np.ndarray:
        return np.bincount(self.targets[self.indices], minlength=classes)


class Store:
    """`groups` holds each row's place in `group_names`: its `partition-by` value, file or label."""

    def __init__(self, folder: Path, digest: str) -> None:
        self.folder, self.digest = folder, digest
        self.about: dict[str, Any] = json.loads((folder / "about.json").read_text("utf-8"))
        with np.load(folder / "index.npz") as index:
            self._offsets, self._targets = index["offsets"], index["targets"]
            self.groups: np.ndarray = index["groups"]
        self.group_names: list[str] = self.about["groups"]

    def found_labels(self) -> list[str]:
        return self.about["classes"] or sorted(self.about["labels"], key=natural_order)

    def rows(self, labels: Sequence[str]) -> Rows:
        """All rows. Classes are numbered by their place in `labels`."""
        targets = self._targets
        if self.about["labels"]:
            places = {label.casefold(): place for place, label in enumerate(labels)}
            for label, where in self.about["labels"].items():
                if label.casefold() not in places:
                    raise DataError(
                        f"{where}: the label {label!r} is not one of the run's {len(labels)} "
                        f"labels. {suggest(label, labels)}"
                    )
            numbers = np.array([places[label.casefold()] for label in self.about["labels"]])
            targets = numbers[targets]
        return Rows(self.folder / "tokens.bin", self._offsets, targets, np.arange(len(targets)))


def natural_order(name: str) -> tuple[float, str]:
    """Whole numbers by value, and then the rest as text."""
    return (int(name) if name.removeprefix("-").isdecimal() else float("inf")), name


def cached(key: object, build: Callable[[Path], None]) -> Path:
    """The cache's folder for `key`, built if it is not there. Racing builders do no harm."""
    name = hashlib.sha256(repr((paths.code_digest(), key)).encode()).hexdigest()[:32]
    folder = paths.cache_folder() / name
    if not folder.exists():
        with tempfile.TemporaryDirectory(dir=folder.parent, prefix=".building-") as scratch:
            (draft := Path(scratch, name)).mkdir()
            build(draft)
            try:
                draft.rename(folder)
            except OSError:
                if not folder.exists():
                    raise
    return folder


def open_store(sources: Sequence[Source], config: Config, task: Task, *, grouped: bool) -> Store:
    digest = hashlib.sha256("".join(source.digest() for source in sources).encode()).hexdigest()
    reading = {key: value for key, value in config.as_dict().items() if key.endswith("-column")}
    tokenizer = task.tokenizer
    key = (
        (digest, [source.location for source in sources], reading),
        (config.task, config.answer_format, config.skip_bad_rows),
        grouped and (config.partition_by, config.partitioner == "files"),
        (config.model, vocabulary_digest(tokenizer), tokenizer.chat_template, task.max_length),
    )
    reader = Reader(config, grouped=grouped)
    return Store(cached(key, lambda folder: _write(folder, sources, reader, task)), digest)


def _write(folder: Path, sources: Sequence[Source], reader: Reader, task: Task) -> None:
    offsets, targets, groups = array("q", [0]), array("i"), array("i")
    label_codes: dict[str, int] = {}
    first_seen: dict[str, str] = {}
    group_codes: dict[str, int] = {}
    truncated = 0
    by_file = reader.grouped and reader.config.partitioner == "files"
    with (folder / "tokens.bin").open("wb") as file:
        for source in sources:
            for (number, row, group), example in encode(source, reader, task):
                target = example.target
                if isinstance(row, LabelledText):
                    # "Refund" and "refund" are one class, spelled as it first appears.
                    target = label_codes.setdefault(row.label.casefold(), len(label_codes))
                    if target == len(first_seen):
                        first_seen[row.label] = f"{source.location}, row {number}"
                    if target >= MAX_LABELS:
                        raise DataError(
                            f"{source.location} has over {MAX_LABELS:,} labels. Check label-column."
                        )
                    group = group or row.label.casefold()
                lengths = [len(example.ids), *map(len, example.ids)]
                record = np.concatenate([lengths, *example.ids, *example.marks]).astype("<i4")
                offsets.append(offsets[-1] + file.write(record.tobytes()))
                targets.append(target)
                groups.append(
                    group_codes.setdefault(source.location if by_file else group, len(group_codes))
                )
                truncated += example.truncated
    if not targets:
        raise DataError(f"{sources[0].location} has no usable rows. {reader.first_skipped}".strip())

    names = sorted(group_codes, key=natural_order)
    places = np.argsort([group_codes[name] for name in names]).astype(np.int32)
    np.savez(
        folder / "index.npz", offsets=offsets, targets=targets, groups=places[np.asarray(groups)]
    )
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


def encode(source: Source, reader: Reader, task: Task) -> Iterator[tuple[Entry, Example]]:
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
