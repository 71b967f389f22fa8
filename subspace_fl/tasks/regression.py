"""A number for each text or pair. The loss is the squared error, in quarters of `label-range`."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from subspace_fl.common.errors import DataError, UserError, WholeFileError
from subspace_fl.config.keys import MOST_NUMBER, Reading, Schedule
from subspace_fl.model.adapter import Adapter
from subspace_fl.model.forward import Example
from subspace_fl.tasks.base import Fit, Parser, Scores, Wanted, classes
from subspace_fl.tasks.base.columns import Header
from subspace_fl.tasks.base.rows import plain
from subspace_fl.tasks.base.tallies import CLEAR, Tally
from subspace_fl.tasks.base.texts import (
    LABELS,
    LabelledText,
    TextTask,
    has_label_column,
    text_parser,
)

if TYPE_CHECKING:
    from subspace_fl.model.lora import LoraModel

NUMBERS = (*LABELS, "score", "value", "rating", "similarity", "stars", "price")
MOMENTS = ("n", "x", "y", "xx", "yy", "xy")  # of the predicted x and the right y
FURTHEST_WITHOUT_BIAS = 10  # units from zero to the range's middle


class Regression(TextTask):
    has_classes, has_values, signed_tallies, skew_by = False, True, True, "value"
    # Steps of a fixed length overshoot a number sooner than a class.
    private = TextTask.private._replace(head_rate=0.015, momentum=0.0)
    fits_head, head_decay = True, 10.0
    problem_type = "regression"
    card_note = "Its one logit is the number, on the data's own scale."

    @staticmethod
    def fit(header: Header, reading: Reading) -> Fit:
        sample = header.sample(reading.label_column, NUMBERS)
        written = [classes.class_key(str(cell)) for cell in sample]
        if reading.labels or 2 * sum(map(bool, map(classes.NUMBER.fullmatch, written))) <= len(
            written
        ):
            return Fit.NO
        keys = list(set(written))
        are_real = classes.real_values(keys, len(sample))
        if has_label_column(header, reading):  # whole numbers there are classes
            return Fit.LIKELY if are_real else Fit.NO
        return Fit.POSSIBLE if are_real or len(keys) > classes.FEW_CLASSES else Fit.UNSURE

    @staticmethod
    def parser(header: Header, reading: Reading, *, labelled: bool) -> Parser:
        label = header.require("label-column", reading.label_column, NUMBERS) if labelled else None
        return text_parser(
            header, reading, lambda row: _number(header.text(row, label)) if labelled else 0.0
        )

    def encode(self, rows: Sequence[LabelledText]) -> list[Example]:
        pairs = zip(super().encode(rows), rows, strict=True)
        return [example._replace(value=row.label or 0.0) for example, row in pairs]

    def show(self, example: Example, texts: Sequence[str]) -> list[str]:
        low, high = self.loss.label_range
        return [f"  {texts[0]}", f"  number: {example.value:g}; most are from {low} to {high}"]

    @property
    def outputs(self) -> int:
        return 1

    @cached_property
    def _scale(self) -> tuple[float, float]:
        """The range's middle, and the unit in which the head trains."""
        low, high = map(float, self.loss.label_range)
        return (low + high) / 2, (high - low) / 4

    @property
    def _zero(self) -> float:
        """What an output of 0 stands for. A causal model's head has no bias that could hold it."""
        return 0.0 if self.causal else self._scale[0]

    def first_head(self, model: "LoraModel", schedule: Schedule, *, private: bool) -> Adapter:
        return self._new_head(model, gentle=True)

    def _new_head(self, model: "LoraModel", *, gentle: bool) -> Adapter:
        """At first it answers with the range's middle."""
        middle, unit = self._scale
        if abs(start := (middle - self._zero) / unit) > FURTHEST_WITHOUT_BIAS:
            raise UserError(
                f"The numbers lie close together around {middle:g}, and a causal model's head has "
                "no bias to get there. Use an encoder, or subtract that from them."
            )
        return self._output(model, torch.zeros(model.head[model.output_name].shape), start)

    def adopt_head(self, model: "LoraModel", saved: Adapter, names: Sequence[str]) -> Adapter:
        if not names and len(saved.get(model.output_name, ())) == 1:
            return self.as_trained(model, saved)
        return {name: tensor for name, tensor in saved.items() if name not in model.output_names}

    def as_saved(self, model: "LoraModel", adapter: Adapter) -> Adapter:
        return adapter | _scaled(model, adapter, self._scale[1], self._zero)

    def as_trained(self, model: "LoraModel", saved: Adapter) -> Adapter:
        return saved | _scaled(model, saved, 1 / self._scale[1], -self._zero / self._scale[1])

    def targets(self, examples: Sequence[Example]) -> np.ndarray:
        values = np.array([example.value for example in examples])
        return ((values - self._zero) / self._scale[1]).astype(np.float32)

    def losses(self, logits: Tensor, targets: Tensor) -> Tensor:
        return (logits[:, 0] - targets).square()

    def tally(self, scores: Scores, pieces: Sequence[Example]) -> list[Tally]:
        """The pairs themselves are for ranking, and are not among the names that may be sent."""
        assert scores.logits is not None
        middle, unit = self._scale
        right = [(piece.value - middle) / unit for piece in pieces]
        predicted = scores.logits[:, 0] + (self._zero - middle) / unit
        return [
            dict(zip(MOMENTS, (1, x, y, x * x, y * y, x * y), strict=True)) | {f"pair {x} {y}": 1}
            for x, y in zip(predicted.tolist(), right, strict=True)
        ]

    @property
    def tally_names(self) -> Sequence[str]:
        return MOMENTS

    @property
    def tally_length(self) -> float:
        return 4.0

    def metrics(self, sums: Mapping[str, float], noise: float = 0.0) -> dict[str, Any]:
        loss = sums["loss-sum"] / sums["count"]
        found = {"loss": loss, "rmse": self._scale[1] * math.sqrt(loss)}
        n, x, y, xx, yy, xy = (sums.get(name, 0) for name in MOMENTS)
        spreads = xx - x * x / max(n, 1), yy - y * y / max(n, 1)
        if min(spreads) <= max(CLEAR * noise, 1e-9 * n, 0):  # one side is constant
            return found
        found["pearson"] = min(max((xy - x * y / max(n, 1)) / math.sqrt(math.prod(spreads)), -1), 1)
        pairs = {name: count for name, count in sums.items() if name.startswith("pair ")}
        if pairs:
            from scipy.stats import spearmanr

            values = np.array([name.split()[1:] for name in pairs], float)
            found["spearman"] = float(
                spearmanr(values.repeat(list(map(int, pairs.values())), axis=0))[0]
            )
        return found

    def predict(
        self, model: "LoraModel", rows: Sequence[LabelledText], wanted: Wanted
    ) -> Iterator[tuple[dict[str, Any], Example]]:
        examples = self.encode(rows)
        for logits, example in zip(self._logits(model, examples), examples, strict=True):
            yield {"value": self._zero + self._scale[1] * logits.item()}, example


def _scaled(model: "LoraModel", adapter: Adapter, factor: float, shift: float) -> Adapter:
    """The output layer that gives `factor` times this one's output, plus `shift`."""
    pairs = zip(model.output_names, (0, shift), strict=False)
    return {name: (factor * adapter[name].double() + own).float() for name, own in pairs}


def _number(cell: str) -> float:
    cell = plain(cell).replace("−", "-")
    if re.fullmatch(r"[-+]?[1-9]\d{0,2}(,\d{3})+(\.\d*)?", cell):
        raise WholeFileError(f"a comma in {cell!r} may mark thousands. Write numbers as 1234.5")
    try:
        number = float(cell.replace(",", "."))
    except ValueError:
        raise DataError(f"{cell[:40]!r} is not a number") from None
    if not abs(number) < MOST_NUMBER / 10:
        raise DataError(f"{cell[:40]!r} is not a number below {MOST_NUMBER / 10:g}")
    return number
