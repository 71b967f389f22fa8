"""Text classification, of single texts or pairs: one class for each row."""

import math
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from itertools import islice
from typing import TYPE_CHECKING, Any

import numpy as np
from torch import Tensor
from torch.nn.functional import cross_entropy

from subspace_fl.config.keys import Reading, Schedule
from subspace_fl.model.adapter import Adapter
from subspace_fl.model.forward import Example
from subspace_fl.tasks.base import Fit, Parser, Wanted, tallies
from subspace_fl.tasks.base.columns import Header
from subspace_fl.tasks.base.output_optimizer import OutputOptimizer
from subspace_fl.tasks.base.texts import LABELS, LabelledText, TextTask, text_parser
from subspace_fl.tasks.classification import shares, skew

if TYPE_CHECKING:
    from subspace_fl.model.lora import LoraModel

SOFTENING = 0.6


class Classification(TextTask):
    ranks = True
    fits_head, head_decay = True, 0.1
    refits_head, faint_gradient = True, 0.2
    problem_type = "single_label_classification"

    @staticmethod
    def fit(header: Header, reading: Reading) -> Fit:
        return Fit.POSSIBLE

    @staticmethod
    def parser(header: Header, reading: Reading, *, labelled: bool) -> Parser:
        label = header.require("label-column", reading.label_column, LABELS) if labelled else None
        return text_parser(header, reading, lambda row: header.text(row, label).strip())

    @staticmethod
    def classes_in(row: LabelledText) -> Sequence[str]:
        return [row.label] if row.label else []

    def show(self, example: Example, texts: Sequence[str]) -> list[str]:
        label = self.labels[example.target]
        return [f"  {texts[0]}", f"  label: {label!r}, one of {len(self.labels)}"]

    def _new_head(self, model: "LoraModel", *, gentle: bool) -> Adapter:
        return {model.output_name: self._from_names(model, gentle=gentle)}

    def head_trainer(
        self, model: "LoraModel", first: Iterator[Example], counts: np.ndarray, schedule: Schedule
    ) -> OutputOptimizer | None:
        if schedule.classifier == "plain":
            return None
        if schedule.classifier != "personal":
            return self._optimizer(model, first, skew.Discounted(model.forward, counts), schedule)
        sample = list(islice(first, shares.SAMPLE_ROWS))  # here the skew is what is to be learnt
        shares.adopt(model, sample, counts)
        return self._optimizer(model, iter(sample), model.forward, schedule)

    def softened(self, weight: Tensor) -> Tensor:
        """Rows that the fit has right then still teach the factors something."""
        return SOFTENING * weight

    def targets(self, examples: Sequence[Example]) -> np.ndarray:
        return np.array([example.target for example in examples])

    def losses(self, logits: Tensor, targets: Tensor) -> Tensor:
        return cross_entropy(logits, targets, reduction="none")

    def _tally_pick(self, right: int, picked: int) -> tallies.Tally:
        return tallies.of_pick(right, picked)

    @cached_property
    def tally_names(self) -> Sequence[str]:
        return ("correct", *tallies.names(len(self.labels)))

    @property
    def tally_length(self) -> float:
        return math.sqrt(3)

    def metrics(self, sums: Mapping[str, float], noise: float = 0.0) -> dict[str, Any]:
        confusions = {"confusions": tallies.confusions(sums, self.labels, noise)}
        return (
            super().metrics(sums, noise) | tallies.by_class(sums, self.labels, noise) | confusions
        )

    def predict(
        self, model: "LoraModel", rows: Sequence[LabelledText], wanted: Wanted
    ) -> Iterator[tuple[dict[str, Any], Example]]:
        options = [{"label": label} for label in self.labels]
        return self._predict_picks(model, rows, wanted.top, lambda _: options)
