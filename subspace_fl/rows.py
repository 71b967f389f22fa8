"""A row of each task as the data readers hand it to the tokenizer, whatever file it came from."""

from typing import NamedTuple, TypedDict


class LabelledText(NamedTuple):
    text: str
    pair: str = ""
    label: str = ""


class Question(NamedTuple):
    context: str
    choices: list[str]
    answer: int = 0


class Turn(TypedDict):
    role: str
    content: str


class Conversation(NamedTuple):
    turns: list[Turn]


Row = LabelledText | Question | Conversation
