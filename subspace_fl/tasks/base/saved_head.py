"""Starting a classifier from a saved output layer. A row belongs to a name, not to a position."""

import re
from collections.abc import Sequence

import torch

from subspace_fl.common.console import log
from subspace_fl.common.errors import listing
from subspace_fl.model.adapter import Adapter
from subspace_fl.tasks.base import classes


def _unnumbered(names: Sequence[str]) -> list[str]:
    """Transformers calls a class without a name LABEL_3. In data, that class is 3."""
    return [re.sub(r"^LABEL_(?=\d+$)", "", name) for name in names]


def keep_by_name(
    output: Adapter, names: Sequence[str], labels: Sequence[str], of: str, *, may_grow: bool = False
) -> Adapter:
    """The output layer's tensors with a row for each label, or nothing if it knows too few.

    One that `may_grow` takes any number of new classes, if none of its own is dropped.
    """
    places = classes.places(_unnumbered(labels), _unnumbered(names))
    known = [place for place in places if place is not None]
    grows = may_grow and len(known) == len(names)
    if not grows and len(known) < max(2, len(labels) / 2):
        log.info(
            "%-10s %s's is not kept: it is for other classes, %s", "head", of, listing(names, 6)
        )
        return {}
    new = [label for label, place in zip(labels, places, strict=True) if place is None]
    added = f"; new are {listing(new, 6)}" if new else ""
    log.info("%-10s kept from %s for %d classes, by name%s", "head", of, len(known), added)
    if may_grow and (dropped := [name for place, name in enumerate(names) if place not in known]):
        log.warning("%10s labels leaves out its classes %s", "", listing(dropped, 6))
    # A new class starts as the mean of the others, which changes no prediction.
    return {
        name: torch.stack([rows[known].mean(0) if p is None else rows[p] for p in places])
        for name, rows in output.items()
    }
