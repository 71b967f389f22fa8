"""Groups by which to skew a simulated split, for rows that have no classes."""

from collections.abc import Callable
from typing import Any

import numpy as np

from subspace_fl.common.seeds import stream

GROUPS = 10
FITTED_ROWS, TOKENS_READ = 4096, 256  # from which topics are found, and of each row
DIRECTIONS, ITERATIONS = 16, 8
Groups = tuple[np.ndarray, list[str]]  # each row's number, and the numbers' names


def by_value(values: np.ndarray) -> Groups:
    """Tenths, from the lowest. Equal values stay together."""
    edges = np.quantile(values, np.arange(1, GROUPS) / GROUPS)
    present, groups = np.unique(np.searchsorted(edges, values), return_inverse=True)
    return groups, [f"tenth {number + 1:2}" for number in present]


def by_topic(hashes: np.ndarray, tokens: Callable[[int], np.ndarray], tokenizer: Any) -> Groups:
    """Latent semantic analysis of which tokens the rows have, and then spherical k-means."""
    from scipy import sparse

    def bags(rows: np.ndarray) -> Any:
        own = [np.unique(tokens(row)[:TOKENS_READ]) for row in rows]
        starts, columns = np.cumsum([0, *map(len, own)]), np.concatenate(own)
        shape = len(rows), len(tokenizer)
        return sparse.csr_array((np.ones(len(columns)), columns, starts), shape)

    fitted = bags(np.argsort(hashes, kind="stable")[:FITTED_ROWS])
    count, rows_with = fitted.shape[0], fitted.sum(0)
    # A token of one row alone joins it to no other.
    rarity = np.log(count / np.maximum(rows_with, 1)) * (rows_with > 1)
    weighted, random = (fitted * rarity).tocsr(), stream("topics")
    weighted = (weighted / np.sqrt(weighted.power(2).sum(1) + 1e-12)[:, None]).tocsr()
    basis = random.normal(size=(count, DIRECTIONS))
    for _ in range(ITERATIONS):
        basis = np.linalg.qr(weighted @ (weighted.T @ basis)).Q
    directions = weighted.T @ basis[:, 1:]  # the first is what all rows share
    places, groups = weighted @ directions, random.integers(GROUPS, size=count)
    for _ in range(ITERATIONS):
        centres = places.T @ np.eye(GROUPS)[groups]
        centres /= np.linalg.norm(centres, axis=0) + 1e-12
        groups = (places @ centres).argmax(1)
    centres = directions @ centres  # (vocabulary, groups)
    parts = np.split(np.arange(len(hashes)), range(FITTED_ROWS, len(hashes), FITTED_ROWS))
    nearest = [(bags(part) @ (rarity[:, None] * centres)).argmax(1) for part in parts]
    present, groups = np.unique(np.concatenate(nearest), return_inverse=True)
    telling = np.argsort(-centres, axis=0)[:2].T
    words = ["/".join(tokenizer.decode([token]).strip() for token in own) for own in telling]
    return groups, [f"{topic}: {words[topic]}" for topic in present]
