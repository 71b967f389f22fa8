"""CSV, TSV and Excel. Every cell stays as written, and a row that may have slipped is refused."""

import csv
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import closing
from itertools import islice
from typing import Any, BinaryIO, NamedTuple, TextIO

from subspace_fl.common.batching import in_batches
from subspace_fl.common.errors import DataError, WholeFileError, listing
from subspace_fl.data.chunks import MAX_LINE_CHARACTERS, Chunk, UsedColumns, is_blank, lines_of

SEPARATORS = ",;\t|"
HEADER_WITHIN_LINES = 30
BEYOND_CHANCE = 5  # lines of one cell that each look like a whole row
BYTE_ORDER_MARK = "\ufeff"  # files that were joined end to end have one before each header
QUOTING = "A cell that holds the separator, a quote or a line break must be in quotes, with its "
QUOTING += "own quotes doubled"


class Record(NamedTuple):
    number: int
    cells: list[str]
    lines: list[str]  # as they stand in the file
    misquoted: bool


def read_table(file: TextIO, used: UsedColumns) -> Iterator[Chunk]:
    csv.field_size_limit(MAX_LINE_CHARACTERS)
    above, dialect = _find_header(list(islice(lines_of(file), HEADER_WITHIN_LINES)), used)
    tabs = dialect["delimiter"] == "\t"
    if tabs and _quotes_are_text(file, above, dialect):
        dialect["quoting"] = csv.QUOTE_NONE
    records = _records(file, above, dialect)
    header = next(records).cells
    while len(header) > 1 and not header[-1].strip():
        header.pop()
    for batch in in_batches(records, lambda record: sum(map(len, record.lines))):
        usual_width = Counter(len(record.cells) for record in batch).most_common(1)[0][0]
        swallowing = _swallowing(batch, dialect)
        rows: dict[int, Sequence[Any] | DataError] = {}
        for number, cells, lines, misquoted in batch:
            if number in swallowing or (misquoted and len(lines) > 1):
                problem = f"a quote opens a cell that runs on for {len(lines)} lines"
                rows[number] = WholeFileError(f"{problem}, which may be rows. {QUOTING}")
            elif misquoted:
                rows[number] = DataError(f"its quotes do not pair up. {QUOTING}")
            elif len(cells) > max(len(header), usual_width) or not is_blank(cells[len(header) :]):
                problem = f"it has {len(cells)} cells, and the header names {len(header)}"
                rows[number] = DataError(f"{problem}. {QUOTING}")
            else:  # editors trim a line's last tabs, and prose has none that could shift a cell
                rows[number] = cells[: len(header)] + [""] * (len(header) - len(cells)) * tabs
        yield Chunk(header, _without_headers(rows, header))


def read_workbook(file: BinaryIO, used: UsedColumns) -> Iterator[Chunk]:
    from openpyxl import load_workbook

    with closing(load_workbook(file, read_only=True, data_only=True)) as book:
        headers = []
        for sheet in book.worksheets:
            sheet.reset_dimensions()  # some programs write wrong ones
            top = islice(sheet.iter_rows(values_only=True), HEADER_WITHIN_LINES)
            names = [["" if cell is None else str(cell) for cell in row] for row in top]
            headers += [(sheet, number, row) for number, row in enumerate(names, 1) if any(row)]
        known = [found for found in headers if used(found[2])]
        if len(sheets := list(dict.fromkeys(sheet.title for sheet, _, _ in known))) > 1:
            raise WholeFileError(f"the sheets {listing(sheets)} all hold rows. Save each as a file")
        if not headers:
            return
        sheet, above, header = (known or headers)[0]
        numbered = enumerate(sheet.iter_rows(above + 1, None, 1, len(header), True), above + 1)
        filled = (row for row in numbered if not is_blank(row[1]))
        for batch in in_batches(filled, lambda row: len(str(row[1]))):
            yield Chunk(header, _without_headers(dict(batch), header))


def _find_header(lines: list[str], used: UsedColumns) -> tuple[int, dict[str, Any]]:
    """How many lines stand above the header, and how `csv` is to read the table."""
    lines = [line.lstrip(BYTE_ORDER_MARK) for line in lines]
    readings = [
        (above, separator, next(csv.reader([line], delimiter=separator, skipinitialspace=True)))
        for above, line in enumerate(lines)
        for separator in SEPARATORS
    ]
    readings = [reading for reading in readings if lines[reading[0]].strip(f'{SEPARATORS}"\r\n ')]
    if not readings:
        raise WholeFileError("it is empty")
    # With no header in sight, go on with the likeliest line, so that the error lists its columns.
    known = [reading for reading in readings if used(reading[2])]
    plausible = known or [reading for reading in readings if sum(map(bool, reading[2])) > 1]
    above, separator, _ = min(plausible or readings, key=lambda r: (r[0], -len(r[2])))
    # A space after the separator is a cell's own, unless the header has one after each.
    spaced = lines[above].count(f"{separator} ") == lines[above].count(separator) > 0
    return above, {"delimiter": separator, "skipinitialspace": spaced}


def _records(file: TextIO, above: int, dialect: dict[str, Any]) -> Iterator[Record]:
    taken: list[str] = []

    def take_lines() -> Iterator[str]:
        for line in islice(lines_of(file), above, None):
            taken.append(line if taken else line.lstrip(BYTE_ORDER_MARK))
            yield taken[-1]

    reader, number = csv.reader(take_lines(), strict=True, **dialect), above
    while True:
        number += 1
        try:
            cells, misquoted = next(reader), False
        except StopIteration:
            return
        except csv.Error:
            cells, misquoted = taken[0].split(dialect["delimiter"]), True
        if misquoted or not is_blank(cells):
            yield Record(number, cells, taken.copy(), misquoted)
        taken.clear()


def _swallowing(batch: Sequence[Record], dialect: dict[str, Any]) -> set[int]:
    """The records that are really several rows between two stray quotes.

    Such a record is valid CSV. What gives it away is that each of its lines is a whole row.
    """
    separator = dialect["delimiter"]
    suspects = {}
    for record in (record for record in batch if len(record.lines) > 1):
        rows = [line.rstrip("\r\n").split(separator) for line in record.lines if line.strip()]
        whole = all(len(row) == len(record.cells) and sum(map(bool, row)) > 1 for row in rows)
        prose = not dialect["skipinitialspace"] and f"{separator} " in "".join(record.lines)
        if whole and not prose:
            suspects[record.number] = rows
    if not suspects:
        return set()
    # A short run of such lines can be chance, above all from a writer that is seen to quote.
    others = (cell for record in batch if record.number not in suspects for cell in record.cells)
    if any(separator in cell or "\n" in cell for cell in others):
        return {number for number, rows in suspects.items() if len(rows) >= BEYOND_CHANCE}
    known = {(column, cell) for record in batch for column, cell in enumerate(record.cells) if cell}
    last_cells = {number: (len(rows[0]) - 1, rows[0][-1]) for number, rows in suspects.items()}
    first_cells = {number: (0, rows[-1][0]) for number, rows in suspects.items()}
    return {
        number
        for number, rows in suspects.items()
        if len(rows) >= 3 or last_cells[number] in known or first_cells[number] in known
    }


def _quotes_are_text(file: TextIO, above: int, dialect: dict[str, Any]) -> bool:
    """Many TSV files, such as GLUE's, never quote: each line is a row, and quotes do not pair."""
    tabs = {line.count("\t") for line in islice(lines_of(file), above, None) if line.strip()}
    records = _records(file, above, dialect)
    return len(tabs) == 1 and any(r.misquoted or len(r.lines) >= BEYOND_CHANCE for r in records)


def _without_headers(
    rows: dict[int, Sequence[Any] | DataError], header: Sequence[str]
) -> dict[int, Sequence[Any] | DataError]:
    """Files that were joined end to end repeat the header."""
    names = [name.strip().casefold() for name in header]
    for number, cells in list(rows.items()):
        if isinstance(cells, DataError) or str(cells[0]).strip().casefold() not in names:
            continue
        found = [str(cell or "").strip().casefold() for cell in cells]
        if found == names:
            del rows[number]
        elif sorted(found) == sorted(names):
            rows[number] = WholeFileError(
                "it is a second header, with the columns in another order"
            )
    return rows
