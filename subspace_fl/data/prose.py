"""A `.txt` file as rows. A whole book as one row could be neither held out nor shared out."""

from collections.abc import Iterator
from typing import TextIO

from subspace_fl.common.batching import in_batches
from subspace_fl.common.errors import WholeFileError
from subspace_fl.data.chunks import Chunk, UsedColumns, lines_of
from subspace_fl.data.tables import BYTE_ORDER_MARK, SEPARATORS

# A passage ends at the first empty line after so many characters, or else at a line's end.
AT_PARAGRAPH, AT_LINE = 2000, 8000


def read_prose(file: TextIO, name: str, used: UsedColumns) -> Iterator[Chunk]:
    first = next(lines_of(file), "").lstrip(BYTE_ORDER_MARK)
    if any(mark in first and used(first.split(mark)) for mark in SEPARATORS):
        raise WholeFileError("it begins with a table's header. Name it .csv or .tsv")
    for batch in in_batches(_passages(file), lambda numbered: len(numbered[1])):
        yield Chunk(["text", "file"], {number: [text, name] for number, text in batch})


def _passages(file: TextIO) -> Iterator[tuple[int, str]]:
    """Each with the number of its first line."""
    first, passage = 0, ""
    for number, line in enumerate(lines_of(file), 1):
        line = line.lstrip(BYTE_ORDER_MARK).rstrip("\r\n")
        if not passage and not line.strip():
            continue
        first, passage = first if passage else number, f"{passage}{line}\n"
        if len(passage) >= (AT_LINE if line.strip() else AT_PARAGRAPH):
            yield first, passage.rstrip()
            passage = ""
    if passage:
        yield first, passage.rstrip()
