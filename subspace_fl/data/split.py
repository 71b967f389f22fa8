"""Dividing rows between evaluation and clients. Everything here works on row numbers."""

import warnings

import numpy as np

from subspace_fl.common.errors import UserError
from subspace_fl.common.seeds import stream

MAX_SCORED_ROWS = 2000
# The Dirichlet partitioner needs over 200 bytes a row. Further rows follow a sample of this size.
MAX_DRAWN_ROWS = 100_000


def is_held_out(hashes: np.ndarray, fraction: float, draw: int = 0) -> np.ndarray:
    """A function of the row alone, so it keeps its side in every file, run and node.

    Draws 0 and 1 use the two halves of the hash, and are independent.
    """
    return (hashes >> (32 * draw)) % 2**32 < fraction * 2**32


def hold_out_by_seed(
    rows: np.ndarray, groups: np.ndarray, fraction: float, *seed: int | str
) -> np.ndarray:
    """The rows that a run of format 1 or 2 holds out."""
    shuffled = stream(*seed).permutation(rows)
    spare = np.delete(shuffled, np.unique(groups[shuffled], return_index=True)[1])
    return np.sort(spare[: min(max(1, round(fraction * len(rows))), MAX_SCORED_ROWS)])


def lowest(rows: np.ndarray, hashes: np.ndarray, limit: int) -> np.ndarray:
    """At most `limit` rows, which do not depend on the rows' order."""
    return np.sort(rows[np.argsort(hashes[rows], kind="stable")[:limit]])


def at_most(rows: np.ndarray, limit: int, *seed: int | str) -> np.ndarray:
    return np.sort(stream(*seed).permutation(rows)[:limit]) if 0 < limit < len(rows) else rows


def draw_owners(
    groups: np.ndarray, clients: int, beta: float | None, least_rows: int, seed: int
) -> np.ndarray:
    """The client of each row: by a Dirichlet(β) draw for each group, or IID if `beta` is None."""
    if len(groups) < clients * least_rows:
        raise UserError(
            f"{len(groups)} training rows are too few for {clients} clients of at least "
            f"{least_rows}. Lower num-clients or min-client-rows."
        )
    owners = np.zeros(len(groups), np.int32)
    if clients == 1:
        return owners

    from datasets import Dataset
    from flwr_datasets.partitioner import DirichletPartitioner, IidPartitioner

    if beta is None:
        order = stream(seed, "iid").permutation(len(groups))  # IidPartitioner does not shuffle
        partitioner = IidPartitioner(clients)
    else:
        order = np.arange(len(groups))
        # It cuts each group's rows in file order, and a file may be sorted by anything.
        stream(seed, "within groups").shuffle(order)
        order, undrawn = np.split(order, [max(MAX_DRAWN_ROWS, 20 * clients * least_rows)])
        partitioner = DirichletPartitioner(
            clients, "group", beta, min_partition_size=least_rows, shuffle=False, seed=seed
        )
    partitioner.dataset = Dataset.from_dict({"group": groups[order], "row": order})
    try:
        with warnings.catch_warnings(action="ignore"):  # one for each draw that it repeats
            for client in range(clients):
                owners[partitioner.load_partition(client)[:]["row"]] = client
    except ValueError as error:
        raise UserError(
            f"Every Dirichlet split at dirichlet-beta={beta} left one of the {clients} clients "
            f"with fewer than {least_rows} rows. Raise dirichlet-beta, lower num-clients or "
            "min-client-rows, or set partitioner='iid'."
        ) from error
    if len(order) < len(groups):
        owners[undrawn] = deal_like(groups[undrawn], groups[order], owners[order], seed)
    return owners


def deal_like(
    groups: np.ndarray, train_groups: np.ndarray, train_owners: np.ndarray, seed: int
) -> np.ndarray:
    """Owners for further rows: each goes to the owner of a random training row of its group."""
    random, owners = stream(seed, "deal"), np.zeros(len(groups), np.int32)
    for group in np.unique(groups):
        candidates = train_owners[train_groups == group]
        members = groups == group
        owners[members] = random.choice(
            candidates if len(candidates) else train_owners, members.sum()
        )
    return owners
