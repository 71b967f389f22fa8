"""Continued pre-training: the loss is on a document's tokens after the first, and on its end."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from subspace_fl.common.batching import in_batches
from subspace_fl.common.errors import DataError
from subspace_fl.config.keys import Reading
from subspace_fl.model.forward import Example
from subspace_fl.tasks.base import Fit, Parser, Query, Wanted, generation
from subspace_fl.tasks.base.columns import Header
from subspace_fl.tasks.base.language import LanguageTask
from subspace_fl.tasks.base.windows import windows

if TYPE_CHECKING:
    from subspace_fl.model.lora import LoraModel

TEXTS = ("text", "content", "document", "body", "article", "context")
# Beside any other column, the text may have labels under a name that is not known.
NO_LABELS = {"", "id", "index", "file", "path", "url", "source", "title"}
NO_LABELS |= {"date", "timestamp", "meta", "metadata"}
WINDOWS_SHOWN = 2


class Document(NamedTuple):
    text: str

    def inputs(self) -> list[str]:
        return [self.text]

    def as_columns(self) -> dict[str, Any]:
        return {"text": self.text}


class Text(LanguageTask):
    title = "raw text (set label-column if it has labels)"
    windowed, reads_prose, skew_by = True, True, "topic"
    takes = ("text",)
    card_note = "It continues a text, and was trained without a chat template."

    @staticmethod
    def fit(header: Header, reading: Reading) -> Fit:
        if reading.labels or reading.label_column:
            return Fit.NO
        return Fit.POSSIBLE if len(set(header.normal) - NO_LABELS) == 1 else Fit.UNSURE

    @staticmethod
    def parser(header: Header, reading: Reading, *, labelled: bool) -> Parser:
        text = header.require("text-column", reading.text_column, TEXTS)
        return lambda row: Document(header.text(row, text))

    @staticmethod
    def row_for(query: Query) -> Document:
        return Document(query.text)

    def encode(self, rows: Sequence[Document]) -> list[Example]:
        """A window begins with the last token of the one before, from which its first follows."""
        examples = []
        for tokens in self._tokens([row.text for row in rows]):
            ids = np.array([*tokens, self.tokenizer.eos_token_id])
            parts = [ids[window] for window, _ in windows(len(ids), self.max_length, 1, 0)]
            examples.append(Example(parts, [np.arange(len(part)) > 0 for part in parts]))
        return examples

    def _tokens(self, texts: list[str]) -> list[list[int]]:
        """Without an end token, which some tokenizers add."""
        found = [ids for batch in in_batches(texts, len) for ids in self.tokenizer(batch).input_ids]
        found = [ids[:-1] if ids[-1:] == [self.tokenizer.eos_token_id] else ids for ids in found]
        if not all(found):
            raise DataError("the tokenizer finds no tokens in it")
        return found

    def show(self, example: Example, texts: Sequence[str]) -> list[str]:
        more = len(texts) - WINDOWS_SHOWN
        return super().show(example, texts[:WINDOWS_SHOWN]) + [f"  and {more} more windows"] * (
            more > 0
        )

    def predict(
        self, model: "LoraModel", rows: Sequence[Document], wanted: Wanted
    ) -> Iterator[tuple[dict[str, Any], Example]]:
        """A long text is continued from its end."""
        whole, stop = (
            self._tokens([self._clip(row.text) for row in rows]),
            self.tokenizer.eos_token_id,
        )
        room = max(self.max_length - wanted.new_tokens, self.max_length // 2)
        prompts = [ids[-room:] for ids in whole]
        written = generation.generate(model, self.tokenizer, prompts, wanted.new_tokens, [stop])
        for given, prompt, ids in zip(whole, prompts, written, strict=True):
            # Decoded alone, the first word would lose its space.
            start, text = (
                self.tokenizer.decode(t, skip_special_tokens=True) for t in (prompt, prompt + ids)
            )
            found = {"continuation": text[len(start) :]} | (
                {} if stop in ids else {"cut_off": True}
            )
            yield found, Example([], [], truncated=len(given) > room)
