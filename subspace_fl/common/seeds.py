"""Random streams named by what they are for, so that no draw depends on an earlier one."""

import hashlib

import numpy as np


def derive_seed(*name: int | str) -> int:
    """A 63-bit seed for a name such as (42, "sample", 3). Nearby names give unrelated seeds."""
    return int.from_bytes(hashlib.sha256(repr(name).encode()).digest()[:8]) >> 1


def stream(*name: int | str) -> np.random.Generator:
    return np.random.default_rng(derive_seed(*name))


def node_number(name: str) -> int:
    """A deployed node's number as a client, which is the same in every run."""
    return derive_seed("node", name)
