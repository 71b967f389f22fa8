"""Which rows train and which are scored. No input is on both sides."""

from dataclasses import dataclass, field

import numpy as np

from subspace_fl.common.errors import DataError
from subspace_fl.config.keys import Datasets
from subspace_fl.data import split
from subspace_fl.data.store import Store


@dataclass(frozen=True)
class Sides:
    """Row numbers. Those of `evaluation` are in the evaluation store, if there is one."""

    train: np.ndarray
    validation: np.ndarray
    evaluation: np.ndarray
    notes: list[str] = field(default_factory=list)  # on rows that are on no side


def by_hash(wanted: Datasets, store: Store, eval_store: Store | None, trained: np.ndarray) -> Sides:
    """`trained` has the hashes of rows that the starting adapter has trained on."""
    hashes, notes = store.hashes, []
    owners = _owners(store)
    unseen = ~np.isin(owners, owners[np.isin(hashes, trained)])
    if eval_store:
        held = np.isin(hashes, eval_store.hashes) | np.isin(owners, _owners(eval_store))
        if held.all():
            raise DataError(
                "Every row of data also stands in eval-data. Name other rows, or leave eval-data "
                "and eval-split unset to hold out a part."
            )
        if held.any():
            what = "rows, or their people," if len(store.people) else "rows"
            notes.append(f"{held.sum():,} {what} also stand in eval-data, and are not trained on")
        evaluation = np.flatnonzero(~np.isin(eval_store.hashes, trained))
        known = len(eval_store.hashes) - len(evaluation)
        # The same rows for every seed, so that seeds differ only in their training.
        evaluation = split.at_most(evaluation, wanted.max_eval_rows, "eval")
    else:
        drawn = split.is_held_out(owners, wanted.eval_fraction)
        held, known = drawn & unseen, (drawn & ~unseen).sum()
        limit = wanted.max_eval_rows or split.MAX_SCORED_ROWS
        scored = held & ~np.isin(hashes, hashes[~held])  # two people may write the same
        evaluation = split.lowest(np.flatnonzero(scored), hashes, limit)
        if held.sum() > limit:
            notes.append(
                f"{held.sum():,} rows are held out and {limit:,} of them scored; "
                "a lower eval-fraction trains on more"
            )
    if known:
        notes.append(f"{known:,} rows are not scored, because init-adapter has trained on them")
    validating = split.is_held_out(owners, wanted.validation_fraction, draw=1) & unseen & ~held
    validation = split.lowest(np.flatnonzero(validating), hashes, split.MAX_SCORED_ROWS)
    return Sides(np.flatnonzero(~held & ~validating), validation, evaluation, notes)


def by_unit(wanted: Datasets, store: Store, eval_store: Store | None) -> Sides:
    """For a node in a private run: no row or person has a say in where another one goes."""
    held = np.zeros(len(store.hashes), bool)
    if not eval_store:
        held = split.is_held_out(_owners(store), wanted.eval_fraction)
    elif len(store.people):
        held = np.isin(store.people, eval_store.people)
    train = np.flatnonzero(~held)
    evaluation = np.arange(len(eval_store.hashes)) if eval_store else np.flatnonzero(held)
    copies = np.isin((eval_store or store).hashes[evaluation], store.hashes[train]).sum()
    note = f"{copies:,} scored rows have copies in training, which inflates the scores"
    return Sides(train, train[:0], evaluation, [note] if copies else [])


def _owners(store: Store) -> np.ndarray:
    """The hashes that decide each row's side: its person's, or else its own."""
    return store.people if len(store.people) else store.hashes


def by_seed(wanted: Datasets, store: Store, eval_store: Store | None, seed: int) -> Sides:
    """The sides of a run of format 1 or 2, which goes on with the rows that it began with."""
    train, groups = np.arange(len(store.groups)), store.groups
    if eval_store:
        evaluation = np.arange(len(eval_store.groups))
    else:
        evaluation = split.hold_out_by_seed(train, groups, wanted.eval_fraction, seed, "held out")
        train = np.setdiff1d(train, evaluation)
    validation = train[:0]
    if share := wanted.validation_fraction:
        validation = split.hold_out_by_seed(train, groups, share, seed, "validation")
    train = np.setdiff1d(train, validation)
    evaluation = split.at_most(evaluation, wanted.max_eval_rows, "eval")
    leaked = np.isin((eval_store or store).hashes[evaluation], store.hashes[train]).sum()
    note = (
        f"this run keeps its older split, in which {leaked:,} scored rows have copies in training"
    )
    return Sides(train, validation, evaluation, [note] if leaked else [])
