"""Reading one cell: a text, or a list."""

import ast
import io
import json
import re
import tokenize
from itertools import pairwise
from typing import Any

from subspace_fl.common.errors import DataError

MAX_PYTHON_CHARACTERS = 2**20  # Python's parser needs several hundred bytes for each
WRITTEN_LIST = re.compile(r"\[\s*(['\"\d{].*)?\]|\(['\"].*\)", re.DOTALL)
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


def is_list(value: Any) -> bool:
    """Whether a cell holds one, or is written as if it did."""
    if isinstance(value, str):
        return WRITTEN_LIST.fullmatch(value.strip()) is not None
    return isinstance(value, list | tuple)


def _python_literal(source: str) -> Any:
    try:
        tokens = tokenize.generate_tokens(io.StringIO(source).readline)
        kinds = [token.type for token in tokens if token.type != tokenize.NL]
        # NumPy prints ['a' 'b'], which Python would read as the one string 'ab'.
        joined = (tokenize.STRING, tokenize.STRING) in pairwise(kinds)
        return None if joined else ast.literal_eval(source)
    except (ValueError, SyntaxError, TypeError, MemoryError, tokenize.TokenError):
        return None
