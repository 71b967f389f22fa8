"""Finding a task's columns in a header, and turning each row's cells into the task's row."""

import re
import string
from collections.abc import Callable, Mapping, Sequence
from itertools import takewhile
from typing import Any

from subspace_fl.config import Config, items
from subspace_fl.data import cells, messages
from subspace_fl.errors import DataError, listing, suggest
from subspace_fl.rows import Conversation, LabelledText, Question, Row, Turn

Parser = Callable[[Sequence[Any]], Row]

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
QUESTIONS = ("question", "ctx", "prompt", "goal", "premise", "text", "context")
PASSAGES = ("context", "passage", "article")
CHOICES = ("endings", "choices", "options")
ONE_CHOICE = re.compile(r"(choice|option|ending|answer|sol)_?([a-z]|\d+)")
ANSWERS = ("label", "answer", "answerkey", "answer_key", "gold", "correct", "target")
MESSAGES = ("messages", "conversations", "conversation")
PROMPTS = ("instruction", "prompt", "question", "input")
CONTEXTS = ("context", "input")
RESPONSES = ("response", "output", "completion", "answer")
SYSTEMS = ("system", "system_prompt")
BAD_RATINGS, GOOD_RATINGS = {"false", "0", "-1", "no", "bad"}, {"true", "1", "yes", "good"}


class Header:
    """Column names, matched in any case and spacing. `used` says what was taken for what."""

    def __init__(self, names: Sequence[str], classes: Mapping[str, Sequence[str]] = {}) -> None:
        self.names = list(names)
        self.normal = [self.normalise(name) for name in names]
        self.used: dict[int, str] = {}
        self.rating: int | None = None  # a column that may say which answers are bad
        self._classes = classes

    @staticmethod
    def normalise(name: object) -> str:
        return re.sub(r"[\s-]+", "_", str(name).strip().casefold())

    def find(self, key: str, given: str, usual: Sequence[str] = ()) -> int | None:
        """The column named `given`, which must exist, or else the first usual one not yet taken."""
        if given and self.normalise(given) not in self.normal:
            raise DataError(f"{key}: there is no column {given!r}. {suggest(given, self.names)}")
        for name in [self.normalise(given)] if given else usual:
            matches = [index for index, other in enumerate(self.normal) if other == name]
            if len(matches) > 1:
                raise DataError(f"two columns are both named {name!r}. Rename one.")
            if matches and (given or matches[0] not in self.used):
                self.used.setdefault(matches[0], key)
                return matches[0]
        return None

    def require(self, key: str, given: str, usual: Sequence[str]) -> int:
        if (index := self.find(key, given, usual)) is None:
            raise DataError(
                f"none of its columns ({listing(self.names)}) is named {listing(usual, 4)}. "
                f"Set {key} to the right one."
            )
        return index

    def text(self, row: Sequence[Any], index: int | None, *, required: bool = True) -> str:
        if index is None:
            return ""
        name, value = self.names[index], row[index]
        if name in self._classes and value is not None:
            if not 0 <= value < len(self._classes[name]):
                raise DataError(f"{name!r} is {value}, which is out of range. Is it unlabelled?")
            value = self._classes[name][value]
        return cells.text(value, name, required=required)


def parser_for(task: str, header: Header, config: Config, *, labelled: bool = True) -> Parser:
    """Without `labelled`, as for predictions, labels and answers are not read."""
    return _PARSERS[task](header, config, labelled)


def infer_task(names: Sequence[str], config: Config) -> str:
    """The first task whose columns are all there. If there is none, the likeliest task's error."""
    normal = set(Header(names).normal)
    if config.choices_column or normal & set(CHOICES) or len(_choice_columns(Header(names))) > 1:
        tasks = ["multiple-choice"]
    elif config.messages_column or config.response_column:
        tasks = ["instruction"]
    elif config.label_column or config.labels or not normal & {*MESSAGES, *RESPONSES}:
        tasks = ["classification"]
    else:
        tasks = ["instruction", "classification"]
    errors = []
    for task in tasks:
        try:
            parser_for(task, Header(names), config)
        except DataError as error:
            errors.append(
                DataError(f"{error} (This is read as {task} data; set task if it is not.)")
            )
        else:
            return task
    raise errors[0]


def check_unrated(header: Header, rows: Sequence[Sequence[Any]]) -> None:
    """Refuse answers that come with a verdict, since the bad ones would be taught too."""
    if (place := header.rating) is None:
        return
    found = {str(row[place]).strip().casefold() for row in rows if place < len(row)}
    found = {rating.removesuffix(".0") for rating in found - {"", "none"}}
    if found & BAD_RATINGS and found <= BAD_RATINGS | GOOD_RATINGS:
        raise DataError(
            f"{header.names[place]!r} rates each answer as good or bad, and instruction tuning "
            "would teach the bad ones too. Keep only the good rows, or rename the column if it is "
            "no rating. To learn the rating, set task='classification' and the text's columns."
        )


def _classification(header: Header, config: Config, labelled: bool) -> Parser:
    label = header.require("label-column", config.label_column, LABELS) if labelled else None
    first, second = config.text_column, config.pair_column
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


def _choice_columns(header: Header) -> list[str]:
    if numbered := [name for name in header.normal if ONE_CHOICE.fullmatch(name)]:
        return sorted(numbered, key=lambda name: (len(name), name))
    letters = list(takewhile(header.normal.__contains__, string.ascii_lowercase))
    if len(letters) > 1 and (after := chr(ord(letters[-1]) + 2)) in header.normal:
        raise DataError(f"its choices skip a letter before {after.upper()}. Set choices-column.")
    return letters


def _multiple_choice(header: Header, config: Config, labelled: bool) -> Parser:
    names = items(config.choices_column)
    if not names and not set(CHOICES) & set(header.normal):
        names = _choice_columns(header)
    columns = [header.require("choices-column", name, CHOICES) for name in names or [""]]
    answer = header.require("label-column", config.label_column, ANSWERS) if labelled else None
    question = header.require("text-column", config.text_column, QUESTIONS)
    passage = header.find("context-column", config.context_column, PASSAGES)

    def parse(row: Sequence[Any]) -> Question:
        choices, keys = cells.choices([row[column] for column in columns])
        parts = header.text(row, passage, required=False), header.text(row, question)
        context = "\n".join(part.strip() for part in parts if part.strip())
        if answer is None:
            return Question(context, choices)
        return Question(
            context, choices, cells.answer(row[answer], choices, keys, config.answer_format)
        )

    return parse


def _instruction(header: Header, config: Config, labelled: bool) -> Parser:
    by_columns = config.text_column or config.response_column
    chat = header.find("messages-column", config.messages_column, () if by_columns else MESSAGES)
    response = prompt = context = reasoning = None
    if chat is None:
        if labelled:
            response = header.require("response-column", config.response_column, RESPONSES)
            reasoning = header.find("reasoning", "", ("reasoning_content",))
        usual = PROMPTS if labelled else (*PROMPTS, "text")
        prompt = header.require("text-column", config.text_column, usual)
        context = header.find("context-column", config.context_column, CONTEXTS)
    system = header.find("system prompt", "", SYSTEMS)
    history = header.find("earlier turns", "", ("history",))
    tools = header.find("tools", "", ("tools", "functions"))
    if labelled and "label" in header.normal and header.normal.index("label") not in header.used:
        header.rating = header.normal.index("label")

    def parse(row: Sequence[Any]) -> Conversation:
        turns = messages.history(None if history is None else row[history])
        if chat is not None:
            turns += messages.turns(row[chat])
        else:
            parts = header.text(row, prompt), header.text(row, context, required=False)
            turns.append(Turn(role="user", content="\n\n".join(p for p in parts if p.strip())))
        if response is not None:
            turns.append(Turn(role="assistant", content=header.text(row, response)))
            if thought := header.text(row, reasoning, required=False).strip():
                turns[-1]["reasoning_content"] = thought
        turns = messages.with_system(header.text(row, system, required=False), turns)
        offered = messages.tools(None if tools is None else row[tools])
        return Conversation(messages.up_to_answer(turns, answered=labelled), offered)

    return parse


_PARSERS = {
    "classification": _classification,
    "multiple-choice": _multiple_choice,
    "instruction": _instruction,
}
