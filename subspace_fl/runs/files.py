"""Writes that a kill or a full disk cannot leave half done."""

import json
import os
from pathlib import Path
from typing import Any

DRAFT_SUFFIX = ".draft"


def write_whole(path: Path, content: str | bytes) -> None:
    """Afterwards the file holds all of `content`, or else what it held before."""
    draft = path.with_name(f".{path.name}{DRAFT_SUFFIX}")
    try:
        with draft.open("wb") as file:
            file.write(content.encode() if isinstance(content, str) else content)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def write_json(path: Path, value: Any) -> None:
    write_whole(path, json.dumps(value, ensure_ascii=False, allow_nan=False) + "\n")


def read_json(path: Path) -> Any:
    return json.loads(path.read_text("utf-8"))


def append_line(path: Path, value: Any) -> None:
    with path.open("a", encoding="utf-8") as file:
        file.write(json.dumps(value, allow_nan=False) + "\n")
        file.flush()
        os.fsync(file.fileno())


def read_lines(path: Path) -> list[Any]:
    """The objects of a JSON Lines file, without a last line that was cut short."""
    text = path.read_text("utf-8") if path.exists() else ""
    return [json.loads(line) for line in text.split("\n")[:-1]]
