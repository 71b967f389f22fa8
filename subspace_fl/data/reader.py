"""Reading sources as a task's rows, with errors that say where they are."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple

from subspace_fl.config import Config
from subspace_fl.data.columns import Header, infer_task, parser_for
from subspace_fl.data.sources import Source
from subspace_fl.errors import DataError
from subspace_fl.rows import Row


class Entry(NamedTuple):
    number: int
    row: Row
    group: str  # its value in the `partition-by` column


@dataclass
class Reader:
    config: Config
    labelled: bool = True
    grouped: bool = False
    skipped: int = 0
    first_skipped: str = ""
    columns: dict[str, str] = field(default_factory=dict)  # what each was taken for
    classes: Sequence[str] = ()  # the label names in order, where the source declares them

    def task_of(self, source: Source) -> str:
        """The task, found from the columns if it is "auto". Fails early if a column is missing."""
        for chunk in source.chunks(self._is_header):
            with _located(source):
                return self._check(chunk.header)
        raise DataError(f"{source.location} has no rows.")

    def entries(self, source: Source) -> Iterator[list[Entry]]:
        for chunk in source.chunks(self._is_header):
            header = Header(chunk.header, chunk.classes)
            with _located(source):
                parse = parser_for(self.config.task, header, self.config, labelled=self.labelled)
                group = header.find("partition-by", self.config.partition_by * self.grouped)
            self.columns |= {header.names[index]: key for index, key in sorted(header.used.items())}
            for name, names in chunk.classes.items():
                if self.columns.get(name) == "label-column":
                    self.classes = names
            entries = []
            for number, cells in zip(chunk.numbers, chunk.rows, strict=True):
                if any(cell is not None and str(cell).strip() for cell in cells):
                    try:
                        entries.append(
                            Entry(number, parse(cells), header.text(cells, group).strip())
                        )
                    except DataError as error:
                        self.reject(source, number, error)
            if entries:
                yield entries

    def reject(self, source: Source, number: int, error: DataError) -> None:
        """Count a bad row if bad rows may be skipped, and otherwise stop at it."""
        message = f"{source.location}, row {number}: {error}."
        if not self.config.skip_bad_rows:
            raise DataError(f"{message} Mend it, or set skip-bad-rows=true.") from None
        self.skipped += 1
        self.first_skipped = self.first_skipped or message

    def _check(self, names: Sequence[str]) -> str:
        if self.config.task == "auto":
            return infer_task(names, self.config)
        parser_for(self.config.task, Header(names), self.config, labelled=self.labelled)
        return self.config.task

    def _is_header(self, names: Sequence[str]) -> bool:
        try:
            self._check(names)
        except DataError:
            return False
        return True


@contextmanager
def _located(source: Source) -> Iterator[None]:
    try:
        yield
    except DataError as error:
        raise DataError(f"{source.location}: {error}") from None
