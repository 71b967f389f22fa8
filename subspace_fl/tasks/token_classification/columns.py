"""A row of words, with a tag for each."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from subspace_fl.common.errors import DataError, WholeFileError
from subspace_fl.config.keys import Reading
from subspace_fl.tasks.base import Fit, Parser, cells
from subspace_fl.tasks.base.columns import Header
from subspace_fl.tasks.base.texts import LABELS

# The usual names, best first.
WORDS = ("tokens", "words", "text", "sentence")
TAGS = ("ner_tags", "tags", "labels", "ner", "label", "pos_tags", "upos")
WORD = re.compile(r"\w+|[^\w\s]")


class Words(NamedTuple):
    words: Sequence[str]
    tags: Sequence[str] = ()

    def inputs(self) -> list[str]:
        return [" ".join(self.words)]

    def as_columns(self) -> dict[str, Any]:
        return {"tokens": self.words, "ner_tags": self.tags}


def fit(header: Header, reading: Reading) -> Fit:
    words, tags = (
        header.sample(reading.text_column, WORDS),
        header.sample(reading.label_column, TAGS),
    )
    are_named = not reading.text_column and {*WORDS[:2]} & {*header.normal}
    if not (are_named or any(map(cells.is_list, words))) or not tags:
        return Fit.NO
    if not (any(map(cells.is_list, tags)) or "ner_tags" in header.normal):
        return Fit.NO
    has_classes = (labels := header.sample("", LABELS)) and not any(map(cells.is_list, labels))
    return Fit.POSSIBLE if has_classes else Fit.LIKELY


def parser(header: Header, reading: Reading, *, labelled: bool) -> Parser:
    tags = header.require("label-column", reading.label_column, TAGS) if labelled else None
    words = header.require("text-column", reading.text_column, WORDS)

    def parse(row: Sequence[Any]) -> Words:
        listed = _entries(row[words], header.names[words])
        if tags is None and header.normal[words] not in WORDS[:2] and not cells.is_list(row[words]):
            listed = WORD.findall(" ".join(listed))  # a sentence, with its punctuation attached
        own = [cells.text(word, "a word", required=False) for word in listed]
        if not own:
            raise DataError(f"{header.names[words]!r} is empty")
        if tags is None:
            return Words(own)
        names = header.texts(_entries(row[tags], header.names[tags]), tags)
        if len(names) != len(own):
            raise DataError(f"it has {len(own)} words and {len(names)} tags")
        if all(name.lstrip("-").isdecimal() for name in names):
            raise WholeFileError(
                "its tags are numbers, which do not say where an entity begins. Write their names, "
                "such as B-PER, or save the data set as Parquet, which keeps a ClassLabel's"
            )
        return Words(own, names)

    return parse


def _entries(cell: Any, name: str) -> Sequence[Any]:
    """A list, or a text with spaces between its entries."""
    if cells.is_list(cell):
        return cells.structure(cell, repr(name))
    return cells.text(cell, name, required=False).split()
