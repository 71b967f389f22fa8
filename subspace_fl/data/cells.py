"""Reading one cell: a text, a list of choices, an answer or a chat."""

import ast
import json
import re
from collections.abc import Sequence
from typing import Any

from subspace_fl.errors import DataError, listing
from subspace_fl.rows import Turn

ROLES = {
    "system": "system",
    "user": "user",
    "human": "user",
    "assistant": "assistant",
    "gpt": "assistant",
}


def text(value: Any, name: str, *, required: bool = True) -> str:
    if isinstance(value, list | dict | bytes):
        raise DataError(f"{name!r} holds a {type(value).__name__}, where one text is needed")
    if isinstance(value, float) and value.is_integer():
        value = int(value)  # pandas makes floats of a column of whole numbers that has gaps
    found = "" if value is None or value != value else str(value)
    if required and not found.strip():
        raise DataError(f"{name!r} is empty")
    return found


def choices(values: Sequence[Any]) -> tuple[list[str], list[str]]:
    """The choices in one cell or in a cell each, and their own keys where the row names them."""
    keys: Sequence[Any] = []
    if len(values) == 1:
        values = _structure(values[0], "the choices")
        if isinstance(values, dict):  # {"text": [...], "label": [...]}, or {"A": ..., "B": ...}
            if isinstance(values.get("text"), list):
                keys, values = values.get("label") or [], values["text"]
            else:
                keys, values = list(values), list(values.values())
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
        from_one = number == len(options) and form != "number"
        hint = ". If answers count from 1, set answer-format='number'" if from_one else ""
        raise DataError(f"the answer {written!r} is out of range for {len(options)} choices{hint}")
    if len(set(fitting.values())) > 1:
        raise DataError(
            f"the answer {written!r} is ambiguous. Set answer-format to one of {listing(fitting)}"
        )
    return next(iter(fitting.values()))


def turns(value: Any, *, answered: bool) -> list[Turn]:
    """A chat that ends with an answer or, without `answered`, just before one."""
    found = []
    for message in _structure(value, "the messages"):
        if not isinstance(message, dict):
            raise DataError("each message must be an object with a role and a content")
        role = str(message.get("role", message.get("from"))).strip().lower()
        if role not in ROLES:
            raise DataError(f"a message has the role {role!r}, not one of {listing(ROLES)}")
        raw = message.get("content", message.get("value"))
        content = text(raw, "content", required=role != "system")
        if content:
            found.append(Turn(role=ROLES[role], content=content))
    while found and (found[-1]["role"] == "assistant") != answered:
        found.pop()
    if not found or found[0]["role"] == "assistant":
        raise DataError("its messages need a prompt" + " and then an assistant's answer" * answered)
    return found


def _position(written: str, folded: Sequence[str]) -> int:
    return folded.index(written.casefold()) if written.casefold() in folded else -1


def _structure(value: Any, name: str) -> Any:
    """A list or an object. A table's cell holds it as JSON or, from pandas, as Python."""
    if isinstance(value, str):
        try:
            value = json.loads(value)
        except ValueError:
            try:
                # NumPy prints ['a' 'b'], which Python would read as the one string 'ab'.
                value = None if re.search(r"""['"]\s+['"]""", value) else ast.literal_eval(value)
            except (ValueError, SyntaxError):
                value = None
    if not isinstance(value, list | dict):
        raise DataError(f"{name} must be a list; in a table's cell, write it as JSON")
    return value
