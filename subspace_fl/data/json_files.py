"""JSON Lines, and JSON files that hold a list of rows."""

import json
from collections.abc import Iterable, Iterator
from typing import Any, TextIO

from subspace_fl.common.batching import in_batches
from subspace_fl.common.errors import DataError, WholeFileError
from subspace_fl.data.chunks import Chunk, is_blank, lines_of
from subspace_fl.data.tables import BYTE_ORDER_MARK

ADVICE = "Give one object on each line, or one list of objects"


def read_json(file: TextIO) -> Iterator[Chunk]:
    if file.read(4096).lstrip(BYTE_ORDER_MARK).lstrip().startswith("["):
        file.seek(0)
        rows = _parse(file.read(), "it is not a whole JSON list")
        if isinstance(rows, DataError):
            raise WholeFileError(str(rows))
        for batch in in_batches(enumerate(rows, 1), lambda _: 0):  # it is in memory already
            yield _chunk(batch)
        return
    filled = ((number, line) for number, line in enumerate(lines_of(file), 1) if line.strip())
    for lines in in_batches(filled, lambda numbered: len(numbered[1])):
        yield _chunk((n, _parse(line, "it is not a whole JSON object")) for n, line in lines)


def _parse(text: str, problem: str) -> Any:
    try:
        return json.loads(text.lstrip(BYTE_ORDER_MARK))
    except RecursionError:
        return DataError("its JSON is nested too deeply")
    except ValueError as error:
        return DataError(f"{problem} ({error}). {ADVICE}")


def _chunk(numbered: Iterable[tuple[int, Any]]) -> Chunk:
    values = dict(numbered)
    objects = [value for value in values.values() if isinstance(value, dict)]
    header = list(dict.fromkeys(key for row in objects for key in row))
    rows: dict[int, Any] = {}
    for number, value in values.items():
        if isinstance(value, DataError):
            rows[number] = value
        elif not isinstance(value, dict):
            rows[number] = DataError(f"it is not a JSON object. {ADVICE}")
        elif value and all(isinstance(cell, dict) and "0" in cell for cell in value.values()):
            raise WholeFileError("it holds columns, not rows. In pandas, pass orient='records'")
        elif not is_blank(list(value.values())):
            rows[number] = [value.get(name) for name in header]
    return Chunk(header, rows)
