"""Reading sources as a task's rows, with errors that say where they are."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

from subspace_fl.common.errors import DataError, WholeFileError
from subspace_fl.common.paths import modules_in
from subspace_fl.config.keys import Datasets, Reading
from subspace_fl.config.run_config import Config
from subspace_fl.data import site_columns
from subspace_fl.data.chunks import Chunk, is_blank
from subspace_fl.data.sources import Source, evaluation_sources, training_sources
from subspace_fl.tasks import infer_task, task_class
from subspace_fl.tasks.base import Parser
from subspace_fl.tasks.base.cells import text
from subspace_fl.tasks.base.columns import Header
from subspace_fl.tasks.base.rows import Row

Extras = Callable[[Sequence[Any]], tuple[str, str, dict[str, Any]]]


class Numbered(NamedTuple):
    number: int
    row: Row
    group: str  # its value in the `partition-by` column
    person: str  # and in `privacy-unit-column`
    id: dict[str, Any]  # {"id": its value}, where a column of ids is carried through


@dataclass
class Reader:
    task: str  # or "auto"
    reading: Reading
    labelled: bool = True
    group_column: str = ""
    needs_group: bool = True  # otherwise a file may lack that column, and a row its value
    unit_column: str = ""
    id_column: str | None = None  # "" is the one named id, if there is one
    sealed: bool = False  # no row may decide how another is read
    skipped: int = 0
    first_skipped: str = ""
    columns: dict[str, str] = field(default_factory=dict)  # what each was taken for
    classes: Sequence[str] = ()  # the label names in order, where the source declares them

    @classmethod
    def for_sources(cls, config: Config, sources: Sequence[Source]) -> "Reader":
        """With the task settled by the first source."""
        task = cls(config.basics.task, config.reading).task_of(sources[0])
        return cls(task, config.reading, unit_column=config.privacy.privacy_unit_column)

    def every_entry(self, sources: Sequence[Source]) -> Iterator[Numbered]:
        return (entry for source in sources for chunk in self.entries(source) for entry in chunk)

    def task_of(self, source: Source) -> str:
        """The task, found from the columns if it is "auto". Fails early if a column is missing."""
        for chunk in self._chunks(source):
            with _located(source):
                return self._interpret(Header(chunk.header, {}, self._sample(chunk, {})), source)[0]
        raise DataError(f"{source.location} has no rows. {self.first_skipped}".strip())

    def entries(self, source: Source) -> Iterator[list[Numbered]]:
        sample: dict[str, list[Any]] = {}
        for chunk in self._chunks(source):
            sample = self._sample(chunk, sample)
            header = Header(chunk.header, chunk.classes, sample)
            with _located(source):
                _, parse = self._interpret(header, source)
                read_extras = self._extras(header)
                whole = [row for row in chunk.rows.values() if isinstance(row, Sequence)]
                for place, check in header.checks.items():
                    check(header.names[place], [row[place] for row in whole if place < len(row)])
            self.columns |= {header.names[index]: key for index, key in sorted(header.used.items())}
            for name, names in header.classes.items():
                if self.columns.get(name) == "label-column":
                    self.classes = list(dict.fromkeys([*self.classes, *names]))
            entries = []
            for number, cells in chunk.rows.items():
                try:
                    entries.append(_parse_whole(number, cells, header, parse, read_extras))
                except DataError as error:
                    self.reject(source, number, error)
            if entries:
                yield entries

    def reject(self, source: Source, number: int, error: DataError) -> None:
        """Count a bad row if it may be skipped, and otherwise stop at it."""
        message = f"{source.location}, row {number}: {error}."
        if isinstance(error, WholeFileError):
            raise DataError(message) from None
        if not self.reading.skip_bad_rows:
            raise DataError(f"{message} Mend it, or set skip-bad-rows=true.") from None
        self.skipped += 1
        self.first_skipped = self.first_skipped or message

    def _sample(self, chunk: Chunk, earlier: dict[str, list[Any]]) -> dict[str, list[Any]]:
        """Each column's filled cells, in the first chunk that has any."""
        rows = [row for row in chunk.rows.values() if isinstance(row, Sequence) and not self.sealed]
        return earlier | {
            name: [row[place] for row in rows if not is_blank(row[place : place + 1])]
            for place, name in enumerate(chunk.header)
            if not earlier.get(name)
        }

    def _chunks(self, source: Source) -> Iterator[Chunk]:
        for chunk in source.chunks(partial(self._used_columns, source), self.reading.encoding):
            if chunk.header:
                yield chunk
                continue
            for number, error in chunk.rows.items():  # not one line of it was a JSON object
                assert isinstance(error, DataError)
                self.reject(source, number, error)

    def _interpret(self, header: Header, source: Source) -> tuple[str, Parser]:
        reading = site_columns.for_file(self.reading, source, header)
        task = infer_task(header.unused, reading) if self.task == "auto" else self.task
        if source.is_prose and not task_class(task).reads_prose:
            raise DataError(f"a .txt file is raw text. Save {task} data as .csv or .jsonl.")
        try:
            return task, task_class(task).parser(header, reading, labelled=self.labelled)
        except DataError as error:
            if not self.columns:
                raise
            raise DataError(f"{error} {site_columns.hint(source)}") from None  # others were read

    def _extras(self, header: Header) -> Extras:
        """Reads what a row has beside its task's columns."""
        has_group = self.needs_group or Header.normalise(self.group_column) in header.normal
        group = header.find("partition-by", self.group_column) if has_group else None
        person = header.find("privacy-unit-column", self.unit_column)
        usual = ["id"] if self.id_column == "" and header.normal.count("id") == 1 else []
        carried = header.find("--id-column", self.id_column or "", usual)

        def read(cells: Sequence[Any]) -> tuple[str, str, dict[str, Any]]:
            ids = {} if carried is None else {"id": _as_id(cells[carried], header.names[carried])}
            own_group = header.text(cells, group, required=self.needs_group).strip()
            return own_group, header.text(cells, person).strip(), ids

        return read

    def _used_columns(self, source: Source, names: Sequence[str]) -> list[int]:
        """Of any task that might read them: which one does may depend on the cells."""
        reading, used = site_columns.for_file(self.reading, source, Header(names)), set[int]()
        for task in modules_in("tasks") if self.task == "auto" else [self.task]:
            with suppress(DataError):
                task_class(task).parser(header := Header(names), reading, labelled=self.labelled)
                used.update(range(len(names)) if header.needs_all else header.used, header.checks)
        if not used:
            return []
        carried = "id" if self.id_column == "" else self.id_column
        extra = set(
            map(Header.normalise, filter(None, (self.group_column, self.unit_column, carried)))
        )
        normal = map(Header.normalise, names)
        return [place for place, name in enumerate(normal) if place in used or name in extra]


def find_task(datasets: Datasets, reading: Reading) -> str:
    sources = training_sources(datasets)
    site_columns.check(reading, sources, evaluation_sources(datasets))
    return Reader("auto", reading).task_of(sources[0])


def _parse_whole(
    number: int, cells: Sequence[Any] | DataError, header: Header, parse: Parser, extras: Extras
) -> Numbered:
    if isinstance(cells, DataError):
        raise cells
    missing = len(header.names) - len(cells)
    padded = [*cells, *[None] * missing]
    try:
        entry = Numbered(number, parse(padded), *extras(padded))
    except RecursionError:
        raise DataError("it is nested too deeply") from None
    if missing:
        # Where rows may stop early, one that a stray separator has shifted looks whole.
        raise WholeFileError(
            f"it has {len(cells)} cells, and the header names {len(header.names)}. End it with a "
            "separator for each empty cell, and put cells that hold the separator in quotes"
        )
    return entry


def _as_id(cell: Any, name: str) -> int | str | None:
    """A whole number stays one, and any other value is text."""
    return cell if isinstance(cell, int | None) else text(cell, name, required=False)


@contextmanager
def _located(source: Source) -> Iterator[None]:
    try:
        yield
    except DataError as error:
        raise DataError(f"{source.location}: {error}") from None
