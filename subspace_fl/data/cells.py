"""Reading one cell: a text, a list of choices or an answer."""

import ast
import io
import json
import re
import tokenize
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

from subspace_fl.errors import DataError, WholeFileError, listing

MAX_CHOICES = 256  # a row's choices go through the model together
MAX_PYTHON_CHARACTERS = 2**20  # Python's parser needs several hundred bytes for each
HALF_A_CHARACTER = re.compile("[\ud800-\udfff]")  # JSON can hold an emoji that was cut in two


def text(value: Any, name: str, *, required: bool = True) -> str:
    if isinstance(value, list | dict | bytes):
        raise DataError(f"{name!r} holds a {type(value).__name__}, where one text is needed")
    if isinstance(value, float) and value.is_integer():
        value = int(value)  # pandas makes floats of a column of whole numbers that has gaps
    found = "" if value is None or value != value else str(value)
    if required and not found.strip():
        raise DataError(f"{name!r} is empty")
    return found if found.isascii() else HALF_A_CHARACTER.sub("\ufffd", found)


def choices(values: Sequence[Any]) -> tuple[list[str], list[str]]:
    """The choices in one cell or in a cell each, and their own keys where the row names them."""
    keys: Sequence[Any] = []
    if len(values) == 1:
        values = structure(values[0], "the choices")
        if isinstance(values, dict):  # {"text": [...], "label": [...]}, or {"A": ..., "B": ...}
            if isinstance(values.get("text"), list):
                keys, values = values.get("label") or [], values["text"]
            else:
                keys, values = list(values), list(values.values())
    if len(values) > MAX_CHOICES:
        raise DataError(f"it has {len(values):,} choices, and the limit is {MAX_CHOICES}")
    found = [text(value, "a choice", required=False).strip() for value in values]
    while found and not found[-1]:  # a row with fewer choices than the table has columns
        found.pop()
    if len(found) < 2 or not all(found):
        raise DataError("it needs at least two choices, and none may be empty")
    return found, [str(key).casefold() for key in keys][: len(found)]


def answer(value: Any, options: Sequence[str], keys: Sequence[str], form: str) -> int:
    """The index of the right choice. With `form` "auto", all readings that fit must agree."""
    written = text(value, "the answer").strip()
    number = int(float(written)) if re.fullmatch(r"\d{1,9}(\.0+)?", written) else -1
    letter = re.fullmatch(r"\(?([a-z])[.)]?", written.lower())
    folded = [option.casefold() for option in options]
    readings = {
        "index": number,
        "number": number - 1,
        "letter": ord(letter[1]) - ord("a") if letter else -1,
        "text": options.index(written) if written in options else _position(written, folded),
    }
    if form != "auto":
        readings = {form: readings[form]}
    elif (by_key := _position(written, keys)) >= 0:
        return by_key
    else:
        del readings["number"]
    fitting = {name: index for name, index in readings.items() if 0 <= index < len(options)}
    if form == "auto" and "index" in fitting and not isinstance(value, str):
        return number
    if not fitting:
        problem = f"the answer {written!r} is out of range for {len(options)} choices"
        if form == "auto" and number == len(options):
            raise WholeFileError(
                f"{problem}. If answers count from 1, set answer-format='number'; if they count "
                "from 0 and this row is wrong, set answer-format='index'"
            )
        raise DataError(problem)
    if len(set(fitting.values())) > 1:
        raise WholeFileError(
            f"the answer {written!r} is ambiguous. Set answer-format to one of {listing(fitting)}"
        )
    return next(iter(fitting.values()))


def structure(value: Any, name: str) -> Any:
    """A list or an object. A table's cell holds it as JSON or, from pandas, as Python."""
    if isinstance(value, str):
        try:
            value = json.loads(value)
        except ValueError:
            value = _python_literal(value) if len(value) <= MAX_PYTHON_CHARACTERS else None
    if not isinstance(value, list | tuple | dict):
        raise DataError(f"{name} must be a list; in a table's cell, write it as JSON")
    return value


def _python_literal(source: str) -> Any:
    try:
        tokens = tokenize.generate_tokens(io.StringIO(source).readline)
        kinds = [token.type for token in tokens if token.type != tokenize.NL]
        # NumPy prints ['a' 'b'], which Python would read as the one string 'ab'.
        joined = (tokenize.STRING, tokenize.STRING) in pairwise(kinds)
        return None if joined else ast.literal_eval(source)
    except (ValueError, SyntaxError, TypeError, MemoryError, tokenize.TokenError):
        return None


def _position(written: str, folded: Sequence[str]) -> int:
    return folded.index(written.casefold()) if written.casefold() in folded else -1
