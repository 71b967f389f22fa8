"""Text classification, of single texts or pairs, through Transformers' classification head."""

import copy
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from itertools import islice
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from tokenizers.processors import TemplateProcessing
from torch.nn.functional import normalize

from subspace_fl.common.console import log
from subspace_fl.common.errors import DataError
from subspace_fl.config.keys import Reading, Schedule
from subspace_fl.model.adapter import Adapter
from subspace_fl.model.forward import Example, Scorer
from subspace_fl.tasks.base import (
    Fit,
    Parser,
    PrivateDefaults,
    Query,
    Scores,
    Task,
    Wanted,
    pick_one,
    tallies,
)
from subspace_fl.tasks.base.columns import Header
from subspace_fl.tasks.classification import features, saved_head, shares, skew

if TYPE_CHECKING:
    from subspace_fl.model.lora import LoraModel
    from subspace_fl.model.pretrained import Pretrained

# The usual names, best first.
TEXTS = ("text", "sentence", "content", "review", "utterance", "query", "question", "comment")
PAIRS = {
    "text": "text_pair",
    "sentence1": "sentence2",
    "premise": "hypothesis",
    "question1": "question2",
    "text1": "text2",
    "text_a": "text_b",
    "question": "sentence",
}
LABELS = ("label", "labels", "category", "class", "intent", "sentiment", "target")
WORD_JOINER = re.compile(r"(?<=\w)[_-](?=\w)")
PRIVATE_NAME_LOGIT = 6.0  # a gentler start than the usual one: a few noisy steps must outweigh it


class LabelledText(NamedTuple):
    text: str
    pair: str = ""
    label: str = ""

    def inputs(self) -> list[str]:
        return [self.text, self.pair]

    def as_columns(self) -> dict[str, Any]:
        return {"text": self.text, "label": self.label} | (
            {"text_pair": self.pair} if self.pair else {}
        )


class Classification(Task):
    has_classes = True
    head_learning_rate, server_momentum = 1e-2, 0.7  # a new classifier has far to go
    private = PrivateDefaults(
        sample_rate=0.33, rate=0.025, head_rate=0.065, head_share=0.9, momentum=0.7
    )
    card_note = "`labels.json` names the classes, in the order of the logits."

    @staticmethod
    def fit(header: Header, reading: Reading) -> Fit:
        return Fit.POSSIBLE

    @staticmethod
    def parser(header: Header, reading: Reading, *, labelled: bool) -> Parser:
        label = header.require("label-column", reading.label_column, LABELS) if labelled else None
        first, second = reading.text_column, reading.pair_column
        if not first:
            usual_pairs = (pair for pair in PAIRS.items() if set(pair) <= set(header.normal))
            first, usual_second = next(usual_pairs, ("", ""))
            second = second or usual_second
        pair = header.find("pair-column", second)
        text = header.require("text-column", first, TEXTS)
        rivals = [
            name for i, name in enumerate(header.normal) if name in TEXTS and i not in header.used
        ]
        if not first and header.normal[text] != "text" and rivals:
            raise DataError(
                f"{header.names[text]!r} or {rivals[0]!r} could be the text. Set text-column."
            )
        return lambda row: LabelledText(
            header.text(row, text).strip(),
            header.text(row, pair).strip(),
            header.text(row, label).strip(),
        )

    @staticmethod
    def row_for(query: Query) -> LabelledText:
        return LabelledText(query.text.strip(), query.pair.strip())

    @staticmethod
    def tokenizer_for(base: "Pretrained", *, legacy: bool) -> Any:
        return _separating_pairs(base.tokenizer) if base.causal and not legacy else base.tokenizer

    def encode(self, rows: Sequence[LabelledText]) -> list[Example]:
        # Targets are filled in later: classes have numbers only once every label is known.
        return self._encode_for_head([(r.text, r.pair) if r.pair else (r.text,) for r in rows])

    def show(self, example: Example, texts: Sequence[str]) -> list[str]:
        label = self.labels[example.target]
        return [f"  {texts[0]}", f"  label: {label!r}, one of {len(self.labels)}"]

    @staticmethod
    def auto_class(base: "Pretrained") -> str:
        return "AutoModelForSequenceClassification"

    def first_head(self, model: "LoraModel", schedule: Schedule, *, private: bool) -> Adapter:
        saved, known = model.saved_output, model.pretrained.classes
        if kept := saved and saved_head.keep_by_name(saved, known, self.labels, of="the model"):
            return kept
        log.info("%-10s new for these classes", "head")
        if schedule.classifier == "plain":
            return {}
        words = [LabelledText(WORD_JOINER.sub(" ", label)) for label in self.labels]
        names = self.encode(words)
        if not private:
            return skew.start_from_names(model, names)
        standardise = self.conditioner(model)
        directions = normalize(standardise(features.output_features(model, names)), dim=1)
        return {model.output_name: PRIVATE_NAME_LOGIT * standardise(directions).cpu()}

    def adopt_head(self, model: "LoraModel", saved: Adapter, names: Sequence[str]) -> Adapter:
        output = {name: saved[name] for name in model.output_names if name in saved}
        if not output:
            return saved
        count = len(output[model.output_name])
        candidates = names, model.pretrained.classes, range(count)
        known = next(list(map(str, found)) for found in candidates if len(found) == count)
        kept = saved_head.keep_by_name(
            output, known, self.labels, "init-adapter", may_grow=bool(names)
        )
        if not kept and not names:
            log.warning("%10s to keep it, set labels to its classes, in its order", "")
        return {name: tensor for name, tensor in saved.items() if name not in output} | kept

    def head_trainer(
        self, model: "LoraModel", first: Iterator[Example], counts: np.ndarray, schedule: Schedule
    ) -> skew.OutputOptimizer | None:
        if schedule.classifier == "plain":
            return None
        scorer: Scorer = skew.Discounted(model.forward, counts)
        if schedule.classifier == "personal":  # here the skew is what is to be learnt
            sample = list(islice(first, shares.SAMPLE_ROWS))
            shares.adopt(model, sample, counts)
            scorer, first = model.forward, iter(sample)
        return skew.OutputOptimizer(model, first, scorer, float(schedule.head_learning_rate))

    def conditioner(self, model: "LoraModel") -> features.Standardiser:
        texts = self.encode([LabelledText(text) for text in features.PLAIN_TEXTS])
        return features.Standardiser(features.output_features(model, texts))

    def score(self, model: Scorer, examples: Sequence[Example]) -> Scores:
        return pick_one(model.head_logits(examples), examples)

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

    def prepare_export(self, merged: Any) -> None:
        merged.config.id2label = dict(enumerate(self.labels))
        merged.config.label2id = {label: index for index, label in enumerate(self.labels)}


def _separating_pairs(tokenizer: Any) -> Any:
    """A tokenizer that puts a token between a pair's texts, as most causal models' do not.

    The rule is saved with the tokenizer, so plain Transformers serves a pair in the same way.
    """
    pair = tokenizer("a", "b", return_special_tokens_mask=True).special_tokens_mask
    if any(pair[pair.index(0) : -pair[::-1].index(0) or None]):
        return tokenizer
    single = tokenizer("a", return_special_tokens_mask=True)
    tokens = tokenizer.convert_ids_to_tokens(single.input_ids)
    mask = single.special_tokens_mask
    before, after = tokens[: mask.index(0)], tokens[len(mask) - mask[::-1].index(0) :]
    separator = tokenizer.sep_token or tokenizer.eos_token
    tokenizer = copy.deepcopy(tokenizer)
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing(
        single=[*before, "$A", *after],
        pair=[*before, "$A", separator, "$B", *after],
        special_tokens=[
            (token, tokenizer.convert_tokens_to_ids(token))
            for token in sorted({*before, separator, *after})
        ],
    )
    return tokenizer
