"""What the data code needs to know of a row, whatever its task."""

import hashlib
import unicodedata
from typing import Any, Protocol


class Row(Protocol):
    def inputs(self) -> list[str]:
        """The texts that the model is given."""

    def as_columns(self) -> dict[str, Any]:
        """The row under its task's usual column names."""


def plain(text: str) -> str:
    """Without what a reader overlooks: letter case, spacing, and the Unicode form."""
    visible = text.replace("\ufeff", "").replace("\u200b", "")
    return " ".join(unicodedata.normalize("NFKC", visible).casefold().split())


def input_hash(row: Row) -> int:
    """64 bits that copies of a row share, whatever their answers and their parts' order.

    It decides which rows a stored run holds out, so it must never change.
    """
    return text_hash("\n".join(sorted(map(plain, row.inputs()))))


def text_hash(text: str) -> int:
    return int.from_bytes(hashlib.sha256(text.encode()).digest()[:8])
