"""Writes that a kill or a full disk cannot leave half done, and reads that name a damaged file."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from subspace_fl.common.errors import UserError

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


def sync_folder(folder: Path) -> None:
    """Without this, a power cut can undo a file's replacement."""
    handle = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(handle)
    finally:
        os.close(handle)


def write_json(path: Path, value: Any) -> None:
    write_whole(path, json.dumps(value, ensure_ascii=False, allow_nan=False) + "\n")


@contextmanager
def reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (ValueError, LookupError, TypeError, EOFError, SafetensorError) as error:
        raise UserError(
            f"{path} is damaged or cut short ({error}). Restore it from a copy."
        ) from error


def read_json(path: Path) -> Any:
    with reading(path):
        return json.loads(path.read_text("utf-8"))


def read_tensors(path: Path) -> dict[str, Any]:
    from safetensors.torch import load

    with reading(path):
        return load(path.read_bytes())


def tensor_names(path: Path) -> list[str]:
    with reading(path), safe_open(path, "numpy") as file:
        return file.keys()


def append_line(path: Path, value: Any) -> None:
    with path.open("a", encoding="utf-8") as file:
        file.write(json.dumps(value, allow_nan=False) + "\n")
        file.flush()
        os.fsync(file.fileno())


def read_lines(path: Path) -> list[Any]:
    """The objects of a JSON Lines file, without a last line that was cut short."""
    with reading(path):
        text = path.read_text("utf-8") if path.exists() else ""
        return [json.loads(line) for line in text.split("\n")[:-1]]
