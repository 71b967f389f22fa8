"""Any number of classes for each text. The loss is each class's binary cross-entropy, summed."""

import math
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from subspace_fl.common.errors import DataError, listing
from subspace_fl.config.keys import Reading, items
from subspace_fl.model.adapter import Adapter
from subspace_fl.model.forward import Example
from subspace_fl.tasks.base import Fit, Parser, Scores, Wanted, cells, classes, tallies
from subspace_fl.tasks.base.columns import Header
from subspace_fl.tasks.base.rows import input_hash
from subspace_fl.tasks.base.texts import (
    LABELS,
    LabelledText,
    TextTask,
    has_label_column,
    text_parser,
)

if TYPE_CHECKING:
    from subspace_fl.model.lora import LoraModel

LISTS = (*LABELS, "tags", "categories", "topics")
SEPARATORS = "|;,"  # the first of these that a cell has divides it
YES, NO = {"1", "true", "yes", "x"}, {"0", "false", "no", ""}
NAME_SHARE = 0.3  # of a classifier's start: here no softmax takes out what all logits share


class MultiLabel(TextTask):
    has_tags = ranks = True
    pace, head_learning_rate = 2.0, 3e-2  # a rare label is in few batches
    head_decay = 0.3
    private = TextTask.private._replace(head_rate=0.04)
    problem_type = "multi_label_classification"
    card_note = f"{TextTask.card_note} A text has each class whose logit is above 0."

    @staticmethod
    def fit(header: Header, reading: Reading) -> Fit:
        if not _has_list_column(header, reading):
            return Fit.POSSIBLE if _flag_columns(header, reading)[1:] else Fit.NO
        sample = header.sample(reading.label_column, LISTS)
        keys = {classes.class_key(str(cell)) for cell in sample}
        if keys <= set(map(classes.class_key, reading.labels)):  # each cell is one class
            return Fit.NO
        sure = Fit.LIKELY if has_label_column(header, reading) else Fit.POSSIBLE
        if any(map(cells.is_list, sample)):
            return sure
        if not classes.tag_lists(list(keys)) or classes.real_values(list(keys), len(sample)):
            return Fit.NO
        # Parts that keep their places, as in "billing|refund", may be one class's path.
        places = {(part, place) for key in keys for place, part in enumerate(_parts(key))}
        is_path = len({len(_parts(key)) for key in keys}) == 1 and len(dict(places)) == len(places)
        return Fit.POSSIBLE if is_path else sure

    @staticmethod
    def parser(header: Header, reading: Reading, *, labelled: bool) -> Parser:
        if not labelled:
            return text_parser(header, reading, lambda _: ())
        if _has_list_column(header, reading):
            column = header.require("label-column", reading.label_column, LISTS)
            return text_parser(header, reading, partial(_listed, header, column))
        flags: list[int] = []
        parse = text_parser(header, reading, partial(_flagged, header, flags))
        header.needs_all = True
        flags += [header.require("label-column", n, ()) for n in _flag_columns(header, reading)]
        header.classes |= {header.names[flag]: [header.names[flag].strip()] for flag in flags}
        if len(flags) < 2:
            raise DataError(
                f"none of its columns ({listing(header.names)}) is named {listing(LISTS, 3)}, and "
                "no two hold 0 or 1. Set label-column to the one, or to a list of the others."
            )
        return parse

    @staticmethod
    def classes_in(row: LabelledText) -> Sequence[str]:
        return row.label or ()

    @staticmethod
    def group_of(row: LabelledText) -> str:
        """Any one of its classes."""
        names = sorted(map(classes.class_key, row.label))
        return names[input_hash(row) % len(names)] if names else "(none)"

    def encode(self, rows: Sequence[LabelledText]) -> list[Example]:
        pairs = zip(super().encode(rows), rows, strict=True)
        return [example._replace(tags=np.arange(len(row.label))) for example, row in pairs]

    def show(self, example: Example, texts: Sequence[str]) -> list[str]:
        names = [self.labels[tag] for tag in example.tags if tag >= 0]
        return [f"  {texts[0]}", f"  labels: {names}, of {len(self.labels)}"]

    def _new_head(self, model: "LoraModel", *, gentle: bool) -> Adapter:
        """At first it expects one class in a row."""
        weight = NAME_SHARE * self._from_names(model, gentle=gentle)
        return self._output(model, weight, -math.log(len(self.labels)))

    def targets(self, examples: Sequence[Example]) -> np.ndarray:
        right = np.zeros((len(examples), len(self.labels)), bool)
        for own, example in zip(right, examples, strict=True):
            own[example.tags[example.tags >= 0]] = True
        return right

    def losses(self, logits: Tensor, targets: Tensor) -> Tensor:
        return binary_cross_entropy_with_logits(logits, targets.float(), reduction="none").sum(1)

    def tally(self, scores: Scores, pieces: Sequence[Example]) -> list[tallies.Tally]:
        assert scores.logits is not None
        return [
            tallies.of_sets(
                {(tag,) for tag in piece.tags.tolist() if tag >= 0},
                {(tag,) for tag in np.flatnonzero(picks).tolist()},
            )
            for piece, picks in zip(pieces, (scores.logits > 0).cpu().numpy(), strict=True)
        ]

    @cached_property
    def tally_names(self) -> Sequence[str]:
        return tallies.names(len(self.labels), confused=False)

    @property
    def tally_length(self) -> float:
        return 2.0

    def metrics(self, sums: Mapping[str, float], noise: float = 0.0) -> dict[str, Any]:
        loss = sums["loss-sum"] / sums["count"]
        return {"loss": loss} | tallies.overall(sums, self.labels, noise)

    def predict(
        self, model: "LoraModel", rows: Sequence[LabelledText], wanted: Wanted
    ) -> Iterator[tuple[dict[str, Any], Example]]:
        examples = self.encode(rows)
        for logits, example in zip(self._logits(model, examples), examples, strict=True):
            chances, places = (
                part.tolist() for part in torch.sigmoid(logits).sort(descending=True)
            )
            names, count = [self.labels[place] for place in places], int((logits > 0).sum())
            found: dict[str, Any] = {"labels": names[:count], "probabilities": chances[:count]}
            top = zip(names[: wanted.top], chances, strict=False)
            if wanted.top:
                found["top"] = [{"label": name, "probability": chance} for name, chance in top]
            yield found, example


def _has_list_column(header: Header, reading: Reading) -> bool:
    if given := reading.label_column:
        return Header.normalise(given) in header.normal or not items(given)[1:]
    return bool(set(LISTS) & set(header.normal))


def _flag_columns(header: Header, reading: Reading) -> list[str]:
    """Those that hold 0 or 1. One with a few other cells is among them, and those are bad rows."""
    if reading.label_column:
        return items(reading.label_column)
    others = [name for place, name in enumerate(header.names) if place not in header.used]
    if not any(map(header.sample, others)):
        known = set(map(Header.normalise, reading.labels or others))
        return [name for name in others if name and Header.normalise(name) in known]
    shares = {
        name: np.mean([classes.class_key(str(cell)) in YES | NO for cell in sample])
        for name in others
        if name and Header.normalise(name) != "id" and (sample := header.sample(name))
    }
    return [name for name, share in shares.items() if share > 0.5]


def _flagged(header: Header, flags: Sequence[int], row: Sequence[Any]) -> list[str]:
    marks = {
        header.names[k]: classes.class_key(cells.text(row[k], "", required=False)) for k in flags
    }
    for name, mark in marks.items():
        if mark not in YES | NO:
            raise DataError(f"{name!r} is {mark[:40]!r}, where 0 or 1 is needed")
    return [name.strip() for name, mark in marks.items() if mark in YES]


def _listed(header: Header, column: int, row: Sequence[Any]) -> list[str]:
    if not cells.is_list(row[column]):
        return _parts(header.text(row, column, required=False))
    listed = cells.structure(row[column], "the labels")
    if listed[2:] and all(entry in (0, 1) for entry in listed):
        raise DataError("its labels are a list of 0 and 1. List their names, or give each a column")
    return header.texts(listed, column)


def _parts(cell: str) -> list[str]:
    separator = next((mark for mark in SEPARATORS if mark in cell), SEPARATORS[0])
    return [part.strip() for part in cell.split(separator) if part.strip()]
