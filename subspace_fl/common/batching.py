"""Working through rows in batches that are bounded by their text, not only by their number."""

from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

T = TypeVar("T")

BATCH_ROWS = 1024
BATCH_CHARACTERS = 2**20  # a tokenizer needs over 200 bytes for each


def in_batches(items: Iterable[T], characters: Callable[[T], int]) -> Iterator[list[T]]:
    batch: list[T] = []
    used = 0
    for item in items:
        batch.append(item)
        used += characters(item)
        if len(batch) == BATCH_ROWS or used >= BATCH_CHARACTERS:
            yield batch
            batch, used = [], 0
    if batch:
        yield batch
