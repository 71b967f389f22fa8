"""Multiple choice. An encoder's head scores each (context, choice) pair; a causal model's score is
the mean log-probability of the choice's tokens. The loss is cross-entropy over the scores."""

import re
import string
from collections.abc import Iterator, Sequence
from itertools import islice, takewhile
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from subspace_fl.common.errors import DataError, UserError, WholeFileError, listing
from subspace_fl.config.keys import Reading
from subspace_fl.model.forward import Example, Scorer
from subspace_fl.tasks.base import Fit, Parser, Query, Scores, Wanted, cells, on_device
from subspace_fl.tasks.base.columns import Header
from subspace_fl.tasks.base.fittable import FittableTask

if TYPE_CHECKING:
    from subspace_fl.model.lora import LoraModel
    from subspace_fl.model.pretrained import Pretrained

# The usual names, best first.
QUESTIONS = ("question", "ctx", "prompt", "goal", "premise", "text", "context")
PASSAGES = ("context", "passage", "article")
CHOICES = ("endings", "choices", "options")
ONE_CHOICE = re.compile(r"(choice|option|ending|answer|sol)_?([a-z]|\d+)")
ANSWERS = ("label", "answer", "answerkey", "answer_key", "gold", "correct", "target")
LONGEST_HEAD = 5.0  # at the start of training
MAX_CHOICES = 256  # a row's choices go through the model together


class Question(NamedTuple):
    context: str
    choices: list[str]
    answer: int = 0

    def inputs(self) -> list[str]:
        return [self.context, *self.choices]

    def as_columns(self) -> dict[str, Any]:
        return {"question": self.context, "choices": self.choices, "answer": self.answer}


class MultipleChoice(FittableTask):
    head_learning_rate = 3e-4  # a single score is easily upset
    fits_head, head_decay = True, 0.3
    takes, ranks = ("text", "choices"), True
    card_note = (
        "An encoder scores each (context, choice) pair. A causal model's score is the mean "
        "log-probability of a space and the choice, after the context."
    )

    @staticmethod
    def fit(header: Header, reading: Reading) -> Fit:
        in_one = reading.choices_column or set(CHOICES) & set(header.normal)
        return Fit.UNIQUE if in_one or len(_choice_columns(header)) > 1 else Fit.NO

    @staticmethod
    def parser(header: Header, reading: Reading, *, labelled: bool) -> Parser:
        names = list(reading.choices_column)
        if not names and not set(CHOICES) & set(header.normal):
            names = _choice_columns(header)
        columns = [header.require("choices-column", name, CHOICES) for name in names or [""]]
        answer = header.require("label-column", reading.label_column, ANSWERS) if labelled else None
        question = header.require("text-column", reading.text_column, QUESTIONS)
        passage = header.find("context-column", reading.context_column, PASSAGES)

        def parse(row: Sequence[Any]) -> Question:
            choices, keys = _choices([row[column] for column in columns])
            parts = header.text(row, passage, required=False), header.text(row, question)
            context = "\n".join(part.strip() for part in parts if part.strip())
            if answer is None:
                return Question(context, choices)
            return Question(
                context, choices, _answer(row[answer], choices, keys, reading.answer_format)
            )

        return parse

    @staticmethod
    def row_for(query: Query) -> Question:
        if len(query.choices) < 2:
            raise UserError("Multiple choice needs --choice at least twice.")
        return Question(query.text.strip(), [choice.strip() for choice in query.choices])

    def show(self, example: Example, texts: Sequence[str]) -> list[str]:
        return [f"{'✓' if i == example.target else ' '} {text}" for i, text in enumerate(texts)]

    @classmethod
    def auto_class(cls, base: "Pretrained") -> str:
        return "AutoModelForCausalLM" if base.causal else "AutoModelForMultipleChoice"

    def encode(self, rows: Sequence[Question]) -> list[Example]:
        return self._encode_continuations(rows) if self.causal else self._encode_pairs(rows)

    def score(self, model: Scorer, examples: Sequence[Example]) -> Scores:
        if self.causal:
            log_probs = model.marked_log_probs(examples)
            tokens = torch.tensor([int(marks.sum()) for row in examples for marks in row.marks])
            scores = log_probs / tokens.to(log_probs.device, non_blocking=True)
        else:
            scores = model.head_logits(examples)[:, 0]
        logits = _by_row(scores, [len(row.ids) for row in examples])
        right = on_device([row.target for row in examples], logits)
        return Scores(cross_entropy(logits, right, reduction="none"), logits)

    def features(self, model: "LoraModel", examples: Sequence[Example]) -> Tensor:
        """What a row's choices have in common changes no chance, and would drown the rest."""
        rows = super().features(model, examples).split([len(row.ids) for row in examples])
        return torch.cat([choices - choices.mean(0) for choices in rows])

    def softened(self, weight: Tensor) -> Tensor:
        """Choices have nearly equal features, so a fit is so steep that any step would upset it."""
        return weight * min(1, LONGEST_HEAD / weight.norm().item())

    def targets(self, examples: Sequence[Example]) -> np.ndarray:
        return np.array([(len(row.ids), row.target) for row in examples])

    def losses(self, logits: Tensor, targets: Tensor) -> Tensor:
        counts, right = targets.unbind(1)
        return cross_entropy(_by_row(logits[:, 0], counts.tolist()), right, reduction="none")

    def predict(
        self, model: "LoraModel", rows: Sequence[Question], wanted: Wanted
    ) -> Iterator[tuple[dict[str, Any], Example]]:
        def options(row: Question) -> list[dict[str, Any]]:
            return [{"index": index, "choice": choice} for index, choice in enumerate(row.choices)]

        return self._predict_picks(model, rows, wanted.top, options)

    def _encode_pairs(self, rows: Sequence[Question]) -> list[Example]:
        texts = [(row.context, choice) for row in rows for choice in row.choices]
        encoded = iter(self._encode_for_head(texts))
        examples = []
        for row in rows:
            pairs = list(islice(encoded, len(row.choices)))
            ids, marks = [pair.ids[0] for pair in pairs], [pair.marks[0] for pair in pairs]
            examples.append(Example(ids, marks, row.answer, any(pair.truncated for pair in pairs)))
        return examples

    def _encode_continuations(self, rows: Sequence[Question]) -> list[Example]:
        contexts = self.tokenizer([self._clip(row.context) for row in rows]).input_ids
        endings = [f" {self._clip(choice)}" for row in rows for choice in row.choices]
        encoded = iter(self.tokenizer(endings, add_special_tokens=False).input_ids)
        examples = []
        for row, context in zip(rows, contexts, strict=True):
            choices = list(islice(encoded, len(row.choices)))
            if not context or not all(choices):
                raise DataError("the tokenizer finds no tokens in the context or in a choice")
            longest = max(map(len, choices))
            # The context gives way first, from its start, but keeps up to half the room. So every
            # choice has tokens, after the same context.
            room = max(self.max_length - longest, self.max_length // 2)
            start = context[:1] if context[0] == self.tokenizer.bos_token_id else []
            kept = start + context[len(start) :][len(start) - room :]
            ids = [np.array(kept + choice)[: self.max_length] for choice in choices]
            marks = [np.arange(len(sequence)) >= len(kept) for sequence in ids]
            truncated = len(context) + longest > self.max_length
            examples.append(Example(ids, marks, row.answer, truncated))
        return examples


def _by_row(scores: Tensor, counts: list[int]) -> Tensor:
    """(rows, choices), where a choice that a row lacks has no chance."""
    offered = torch.arange(max(counts)) < torch.tensor(counts)[:, None]
    empty = scores.new_full(offered.shape, -torch.inf)
    return empty.masked_scatter(on_device(offered, scores), scores)


def _choice_columns(header: Header) -> list[str]:
    if numbered := [name for name in header.normal if ONE_CHOICE.fullmatch(name)]:
        return sorted(numbered, key=lambda name: (len(name), name))
    letters = list(takewhile(header.normal.__contains__, string.ascii_lowercase))
    if len(letters) > 1 and (after := chr(ord(letters[-1]) + 2)) in header.normal:
        raise DataError(f"its choices skip a letter before {after.upper()}. Set choices-column.")
    return letters


def _choices(values: Sequence[Any]) -> tuple[list[str], list[str]]:
    """The choices in one cell or in a cell each, and their own keys where the row names them."""
    keys: Sequence[Any] = []
    if len(values) == 1:
        values = cells.structure(values[0], "the choices")
        if isinstance(values, dict):  # {"text": [...], "label": [...]}, or {"A": ..., "B": ...}
            if isinstance(values.get("text"), list):
                keys, values = values.get("label") or [], values["text"]
            else:
                keys, values = list(values), list(values.values())
    if len(values) > MAX_CHOICES:
        raise DataError(f"it has {len(values):,} choices, and the limit is {MAX_CHOICES}")
    found = [cells.text(value, "a choice", required=False).strip() for value in values]
    while found and not found[-1]:  # a row with fewer choices than the table has columns
        found.pop()
    if len(found) < 2 or not all(found):
        raise DataError("it needs at least two choices, and none may be empty")
    return found, [str(key).casefold() for key in keys][: len(found)]


def _answer(value: Any, options: Sequence[str], keys: Sequence[str], form: str) -> int:
    """The index of the right choice. With `form` "auto", all readings that fit must agree."""
    written = cells.text(value, "the answer").strip()
    number = int(float(written)) if re.fullmatch(r"\d{1,9}(\.0+)?", written) else -1
    letter = re.fullmatch(r"\(?([a-z])[.)]?", written.lower())
    folded = [option.casefold() for option in options]
    readings = {
        "index": number,
        "number": number - 1,
        "letter": ord(letter[1]) - ord("a") if letter else -1,
        "text": options.index(written) if written in options else _position(written, folded),
    }
    if form != "auto":
        readings = {form: readings[form]}
    elif (by_key := _position(written, keys)) >= 0:
        return by_key
    else:
        del readings["number"]
    fitting = {name: index for name, index in readings.items() if 0 <= index < len(options)}
    if form == "auto" and "index" in fitting and not isinstance(value, str):
        return number
    if not fitting:
        problem = f"the answer {written!r} is out of range for {len(options)} choices"
        if form == "auto" and number == len(options):
            raise WholeFileError(
                f"{problem}. If answers count from 1, set answer-format='number'; if they count "
                "from 0 and this row is wrong, set answer-format='index'"
            )
        raise DataError(problem)
    if len(set(fitting.values())) > 1:
        raise WholeFileError(
            f"the answer {written!r} is ambiguous. Set answer-format to one of {listing(fitting)}"
        )
    return next(iter(fitting.values()))


def _position(written: str, folded: Sequence[str]) -> int:
    return folded.index(written.casefold()) if written.casefold() in folded else -1
