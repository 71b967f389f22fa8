"""What every reader yields, so that no file has to fit in memory."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TextIO

from subspace_fl.common.errors import DataError, WholeFileError

MAX_LINE_CHARACTERS = 2**24

# The places of the columns that a task reads among these names; none if they are not its header.
UsedColumns = Callable[[Sequence[str]], Sequence[int]]


@dataclass(frozen=True)
class Chunk:
    header: Sequence[str]
    # By the number that a spreadsheet or an editor shows: a row's cells, or why it has none.
    rows: Mapping[int, Sequence[Any] | DataError]
    classes: Mapping[str, Sequence[str]] = field(default_factory=dict)  # names for coded columns


def is_blank(cells: Sequence[Any]) -> bool:
    return all(cell is None or (isinstance(cell, str) and not cell.strip()) for cell in cells)


def lines_of(file: TextIO) -> Iterator[str]:
    """From the file's start. A line past the limit is refused without being read to its end."""
    file.seek(0)
    number = 0
    while line := file.readline(MAX_LINE_CHARACTERS + 1):
        number += 1
        if len(line) > MAX_LINE_CHARACTERS:
            raise WholeFileError(f"line {number} has over {MAX_LINE_CHARACTERS:,} characters")
        yield line
