"""A long row's tokens as overlapping windows, in which each token is scored once."""

from collections.abc import Iterator

import numpy as np


def windows(length: int, room: int, before: int, after: int) -> Iterator[tuple[slice, np.ndarray]]:
    """Each window, and which of its tokens it scores: all but its context at an inner edge."""
    done = 0
    while done < length:
        start = max(0, done - before)
        end = min(start + room, length)
        stop = length if end == length else end - after
        places = np.arange(start, end)
        yield slice(start, end), (done <= places) & (places < stop)
        done = stop
