"""Text classification, of single texts or pairs, through Transformers' classification head."""

import copy
from collections.abc import Sequence
from typing import Any

from tokenizers.processors import TemplateProcessing

from subspace_fl.rows import LabelledText
from subspace_fl.tasks.base import Example, Model, Scores, Task, pick_one


class Classification(Task):
    def encode(self, rows: Sequence[LabelledText]) -> list[Example]:
        # Targets are filled in later: classes have numbers only once every label is known.
        return self._encode_for_head(
            [(row.text, row.pair) if row.pair else (row.text,) for row in rows]
        )

    def score(self, model: Model, examples: Sequence[Example]) -> Scores:
        return pick_one(model.head_logits(examples), examples)


def separating_pairs(tokenizer: Any) -> Any:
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
