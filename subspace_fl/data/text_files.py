"""CSV, TSV, JSON and JSON Lines through pandas, with every guess at a cell's type switched off."""

import csv
import io
import json
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any, TextIO

import pandas as pd

from subspace_fl.data.chunks import CHUNK_ROWS, Chunk
from subspace_fl.errors import DataError

SEPARATORS = ",;\t|"
HEADER_WITHIN_LINES = 30
MAX_CELL_CHARACTERS = 2**24


def read_text_file(path: Path, is_header: Callable[[Sequence[str]], bool]) -> Iterator[Chunk]:
    try:
        with path.open(encoding="utf-8-sig") as file:
            if path.suffix.lower() in (".csv", ".tsv"):
                yield from _read_table(file, is_header)
            else:
                yield from _read_json(file)
    except UnicodeDecodeError as error:
        raise DataError(
            f"{path} is not UTF-8 text. Save it as UTF-8 (in a spreadsheet: 'CSV UTF-8')."
        ) from error
    except (pd.errors.ParserError, csv.Error) as error:
        raise DataError(
            f"{path} is not a valid table: {error}. A cell that holds the separator, a quote or a "
            "line break must be in quotes, with its own quotes doubled."
        ) from error
    except ValueError as error:
        raise DataError(f"{path} cannot be read: {error}.") from error


def _read_table(file: TextIO, is_header: Callable[[Sequence[str]], bool]) -> Iterator[Chunk]:
    csv.field_size_limit(MAX_CELL_CHARACTERS)
    lines_above, separator = _find_header(list(islice(file, HEADER_WITHIN_LINES)), is_header)
    file.seek(0)
    for _ in range(lines_above):
        file.readline()
    frames = pd.read_csv(
        file,
        sep=separator,
        header=None,
        dtype=object,
        na_filter=False,
        skip_blank_lines=False,
        skipinitialspace=True,
        chunksize=CHUNK_ROWS,
        engine="python",  # the C engine cuts a too-long row silently if it begins a chunk
    )
    header: list[str] = []
    number = lines_above
    try:
        for frame in frames:
            rows, numbers = [], []
            for row in _cells(frame):
                number += 1
                header = header or row
                if row != header:  # files joined end to end repeat it
                    rows.append(row)
                    numbers.append(number)
            yield Chunk(header, rows, numbers)
    except (pd.errors.ParserError, csv.Error) as error:
        counted = "lines count from the header" if "line" in str(error) else ""
        where = counted or f"within rows {number + 1} to {number + CHUNK_ROWS}"
        raise csv.Error(f"{error} ({where})") from error


def _find_header(lines: list[str], is_header: Callable[[Sequence[str]], bool]) -> tuple[int, str]:
    """How many lines stand above the header, and the separator."""
    readings = [
        (number, separator, next(csv.reader([line], delimiter=separator, skipinitialspace=True)))
        for number, line in enumerate(lines)
        for separator in SEPARATORS
        if line.strip()
    ]
    if not readings:
        raise ValueError("it is empty")
    # With no header in sight, go on with the likeliest line, so that the error lists its columns.
    known = [reading for reading in readings if is_header(reading[2])]
    plausible = known or [reading for reading in readings if sum(map(bool, reading[2])) > 1]
    number, separator, _ = min(plausible or readings, key=lambda r: (r[0], -len(r[2])))
    return number, separator


def _read_json(file: TextIO) -> Iterator[Chunk]:
    is_array = file.read(4096).lstrip().startswith("[")
    file.seek(0)
    if is_array:
        frame = _json_frame(file.read(), lines=False)
        for start in range(0, len(frame), CHUNK_ROWS):
            rows = _cells(frame[start : start + CHUNK_ROWS])
            yield Chunk(
                list(map(str, frame.columns)), rows, range(start + 1, start + 1 + len(rows))
            )
        return
    filled = ((number, line) for number, line in enumerate(file, 1) if line.strip())
    while numbered := dict(islice(filled, CHUNK_ROWS)):
        try:
            frame = _json_frame("".join(numbered.values()), lines=True)
            if len(frame) != len(numbered):
                raise ValueError("it does not have one JSON object on each line")
        except ValueError:
            _blame_line(numbered)
            raise
        yield Chunk(list(map(str, frame.columns)), _cells(frame), list(numbered))


def _json_frame(text: str, *, lines: bool) -> pd.DataFrame:
    try:
        return pd.read_json(
            io.StringIO(text),
            lines=lines,
            dtype=False,
            convert_axes=False,
            precise_float=True,
        )
    except (TypeError, AttributeError) as error:
        raise ValueError("not every row is a JSON object") from error


def _blame_line(numbered: dict[int, str]) -> None:
    for number, line in numbered.items():
        try:
            if not isinstance(json.loads(line), dict):
                raise ValueError(f"line {number} is not a JSON object")
        except json.JSONDecodeError as error:
            raise ValueError(
                f"line {number} is not a whole JSON object ({error.msg}). Give one object on each "
                "line, or one list of objects"
            ) from None


def _cells(frame: pd.DataFrame) -> list[list[Any]]:
    return frame.astype(object).where(frame.notna(), None).to_numpy().tolist()
