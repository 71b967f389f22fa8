"""What every reader yields, so that no file has to fit in memory."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

CHUNK_ROWS = 1024


@dataclass(frozen=True)
class Chunk:
    header: Sequence[str]
    rows: Sequence[Sequence[Any]]  # None where a value is missing
    numbers: Sequence[int]  # of the rows, as a spreadsheet or an editor shows them
    classes: Mapping[str, Sequence[str]] = field(default_factory=dict)  # names for coded columns
