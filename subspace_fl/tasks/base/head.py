"""What tasks with a new output layer share: how it starts, trains, and is kept and exported."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
from torch import Tensor

from subspace_fl.common.console import log
from subspace_fl.config.keys import Schedule
from subspace_fl.model.adapter import Adapter
from subspace_fl.model.forward import Example, Scorer
from subspace_fl.tasks.base import PrivateDefaults, Query, Scores, on_device, saved_head
from subspace_fl.tasks.base.features import (
    PLAIN_TEXTS,
    Standardiser,
    in_place_of_bias,
)
from subspace_fl.tasks.base.fittable import FittableTask
from subspace_fl.tasks.base.output_optimizer import OutputOptimizer

if TYPE_CHECKING:
    from subspace_fl.model.lora import LoraModel

SAMPLE_ROWS = 32  # from which a client estimates its features' mean and spread


class HeadTask(FittableTask):
    has_classes = True
    head_learning_rate, server_momentum = 1e-2, 0.7  # a new classifier has far to go
    private = PrivateDefaults(
        sample_rate=0.33, rate=0.025, head_rate=0.065, head_share=0.9, momentum=0.7
    )
    card_note = "`labels.json` names the classes, in the order of the logits."
    problem_type: ClassVar[str | None] = None  # Transformers' name for the loss

    def first_head(self, model: "LoraModel", schedule: Schedule, *, private: bool) -> Adapter:
        saved, known = model.saved_output, model.saved_classes
        if kept := saved and saved_head.keep_by_name(saved, known, self.labels, of="the model"):
            return kept
        log.info("%-10s new for these classes", "head")
        gentle = private or schedule.classifier == "fitted"
        return {} if schedule.classifier == "plain" else self._new_head(model, gentle=gentle)

    def adopt_head(self, model: "LoraModel", saved: Adapter, names: Sequence[str]) -> Adapter:
        output = {name: saved[name] for name in model.output_names if name in saved}
        if not output:
            return saved
        count = len(output[model.output_name])
        candidates = names, model.saved_classes, range(count)
        known = next(list(map(str, found)) for found in candidates if len(found) == count)
        kept = saved_head.keep_by_name(
            output, known, self.labels, "init-adapter", may_grow=bool(names)
        )
        if not kept and not names:
            log.warning("%10s to keep it, set labels to its classes, in its order", "")
        return {name: tensor for name, tensor in saved.items() if name not in output} | kept

    def head_trainer(
        self, model: "LoraModel", first: Iterator[Example], counts: np.ndarray, schedule: Schedule
    ) -> OutputOptimizer | None:
        if schedule.classifier == "plain":
            return None
        return self._optimizer(model, first, model.forward, schedule)

    def conditioner(self, model: "LoraModel") -> Standardiser:
        return Standardiser.of(self._features_of(model, PLAIN_TEXTS))

    def prepare_export(self, merged: Any) -> None:
        names = self.labels or ["value"]
        merged.config.problem_type = self.problem_type
        merged.config.id2label = dict(enumerate(names))
        merged.config.label2id = {label: index for index, label in enumerate(names)}

    def score(self, model: Scorer, examples: Sequence[Example]) -> Scores:
        logits = model.head_logits(examples)
        return Scores(self.losses(logits, on_device(self.targets(examples), logits)), logits)

    @abstractmethod
    def _new_head(self, model: "LoraModel", *, gentle: bool) -> Adapter:
        """An output layer that no row has shaped."""

    def _features_of(self, model: "LoraModel", texts: Sequence[str]) -> Tensor:
        return self.features(model, self.encode([self.row_for(Query(text)) for text in texts]))

    def _output(self, model: "LoraModel", weight: Tensor, bias: float) -> Adapter:
        """An output layer that gives about `bias` for an ordinary text."""
        seen = self._features_of(model, PLAIN_TEXTS).cpu()
        shifts = bias - weight @ seen.mean(0)
        if len(model.output_names) == 1:
            return {model.output_name: weight + in_place_of_bias(seen, shifts)}
        return dict(zip(model.output_names, (weight, shifts), strict=True))

    def _optimizer(
        self, model: "LoraModel", first: Iterator[Example], scorer: Scorer, schedule: Schedule
    ) -> OutputOptimizer:
        rate = float(schedule.head_learning_rate)
        seen = self.features(model, list(islice(first, SAMPLE_ROWS if rate else 1)))
        return OutputOptimizer(model, seen, scorer, rate)
