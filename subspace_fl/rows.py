"""A row of each task as the data readers hand it to the tokenizer, whatever file it came from."""

import hashlib
import unicodedata
from collections.abc import Sequence
from typing import Any, NamedTuple, NotRequired, TypedDict


class LabelledText(NamedTuple):
    text: str
    pair: str = ""
    label: str = ""

    def inputs(self) -> list[str]:
        return [self.text, self.pair]


class Question(NamedTuple):
    context: str
    choices: list[str]
    answer: int = 0

    def inputs(self) -> list[str]:
        return [self.context, *self.choices]


class Turn(TypedDict):
    """A message in the form that Transformers' chat templates take."""

    role: str
    content: str
    reasoning_content: NotRequired[str]
    tool_calls: NotRequired[list[dict[str, Any]]]
    tool_call_id: NotRequired[str]
    name: NotRequired[str]
    weight: NotRequired[int]  # 0: an answer that is context, and is not trained on


class Conversation(NamedTuple):
    turns: list[Turn]
    tools: Sequence[dict[str, Any]] = ()

    def inputs(self) -> list[str]:
        return [turn["content"] for turn in self.turns if turn["role"] != "assistant"]


Row = LabelledText | Question | Conversation


def plain(text: str) -> str:
    """Without what a reader overlooks: letter case, spacing, and the Unicode form."""
    visible = text.replace("\ufeff", "").replace("\u200b", "")
    return " ".join(unicodedata.normalize("NFKC", visible).casefold().split())


def input_hash(row: Row) -> int:
    """64 bits that copies of a row share, whatever their answers and their parts' order.

    It decides which rows a stored run holds out, so it must never change.
    """
    joined = "\n".join(sorted(map(plain, row.inputs())))
    return int.from_bytes(hashlib.sha256(joined.encode()).digest()[:8])
