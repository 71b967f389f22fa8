"""What tasks share that put Transformers' classification head on a text, or on a pair."""

import copy
import re
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from tokenizers.processors import TemplateProcessing
from torch import Tensor
from torch.nn.functional import normalize

from subspace_fl.common.errors import DataError
from subspace_fl.config.keys import Reading
from subspace_fl.model.forward import Example
from subspace_fl.tasks.base import Query
from subspace_fl.tasks.base.columns import Header
from subspace_fl.tasks.base.head import HeadTask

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
NAME_LOGIT = 30.0  # for a cosine of 1 between a text's features and a label name's
GENTLE_NAME_LOGIT = 6.0  # as a fit's prior, or where a few noisy steps must outweigh it


class LabelledText(NamedTuple):
    text: str
    pair: str = ""
    label: Any = ""  # a class's name, a list of them, or a number

    def inputs(self) -> list[str]:
        return [self.text, self.pair]

    def as_columns(self) -> dict[str, Any]:
        return {"text": self.text, "label": self.label} | (
            {"text_pair": self.pair} if self.pair else {}
        )


class TextTask(HeadTask):
    @staticmethod
    def row_for(query: Query) -> LabelledText:
        return LabelledText(query.text.strip(), query.pair.strip())

    @staticmethod
    def tokenizer_for(base: "Pretrained", *, legacy: bool) -> Any:
        return _separating_pairs(base.tokenizer) if base.causal and not legacy else base.tokenizer

    def encode(self, rows: Sequence[LabelledText]) -> list[Example]:
        # Classes are filled in later: they have numbers only once every label is known.
        return self._encode_for_head([(r.text, r.pair) if r.pair else (r.text,) for r in rows])

    @classmethod
    def auto_class(cls, base: "Pretrained") -> str:
        return "AutoModelForSequenceClassification"

    def _from_names(self, model: "LoraModel", *, gentle: bool) -> Tensor:
        """Weights that score a text by how near it is to each label's name.

        Names that the model cannot tell apart give weights near zero.
        """
        names = self._features_of(model, [WORD_JOINER.sub(" ", label) for label in self.labels])
        if gentle:
            standardise = self.conditioner(model)
            return GENTLE_NAME_LOGIT * standardise(normalize(standardise(names), dim=1)).cpu()
        names = names.cpu()  # (classes, width)
        direction = normalize(names.mean(0), dim=0)
        differences = names - torch.outer(names @ direction, direction)
        return NAME_LOGIT * differences / names.square().sum(1).mean()


def has_label_column(header: Header, reading: Reading) -> bool:
    return bool(reading.label_column or set(LABELS) & set(header.normal))


def text_parser(
    header: Header, reading: Reading, label: Callable[[Sequence[Any]], Any]
) -> Callable[[Sequence[Any]], LabelledText]:
    """Reads the text or the pair, from among the columns that the label has left."""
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
        header.text(row, text).strip(), header.text(row, pair).strip(), label(row)
    )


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
