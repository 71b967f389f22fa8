"""Instruction tuning: the loss is on the assistant's tokens, and on the one that ends its turn."""

import math
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property

import numpy as np

from subspace_fl.errors import DataError
from subspace_fl.rows import Conversation
from subspace_fl.tasks.base import Example, Model, Scores, Task
from subspace_fl.tasks.chat import ChatFormat

MAX_ANSWERS = 256  # within max-length: each one's prompt is rendered and tokenised anew


class Instruction(Task):
    @cached_property
    def chat(self) -> ChatFormat:
        return ChatFormat(self.tokenizer, self.base_stop_ids)

    def encode(self, rows: Sequence[Conversation]) -> list[Example]:
        return [self._encode_chat(row) for row in rows]

    def pieces(self, example: Example) -> list[Example]:
        return [Example([i], [m]) for i, m in zip(example.ids, example.marks, strict=True)]

    def score(self, model: Model, examples: Sequence[Example]) -> Scores:
        pieces = [piece for example in examples for piece in self.pieces(example)]
        return Scores(-model.marked_log_probs(pieces).sum(), sum(map(self.count, examples)))

    def count(self, example: Example) -> int:
        return sum(int(marks[1:].sum()) for marks in example.marks)

    @staticmethod
    def metrics(sums: Mapping[str, float]) -> dict[str, float]:
        loss = sums["loss-sum"] / sums["count"]
        return {"loss": loss, "perplexity": math.exp(min(loss, 700))}  # exp overflows beyond

    def encode_prompt(self, row: Conversation) -> Example:
        """The tokens after which the model answers. As in training, a long one loses its middle."""
        ids = self._tokens(self._clip(self.chat.prompt(row.turns, row.tools)))
        kept, marks = self._fit(np.array([*ids, 0]), np.arange(len(ids) + 1) == len(ids))
        return Example([kept[:-1]], [marks[:-1]], truncated=len(ids) >= self.max_length)

    def decode_answer(self, ids: Sequence[int]) -> str:
        """Generated tokens as text, without the template's own lead-in and from the stop on."""
        ids = list(ids)
        end = next((i for i, token in enumerate(ids) if token in self.chat.stop_ids), len(ids))
        text = self.tokenizer.decode(ids[:end], skip_special_tokens=True)
        lead_in = self.tokenizer.decode(self._tokens(self.chat.lead_in), skip_special_tokens=True)
        return text.removeprefix(lead_in)

    def _encode_chat(self, row: Conversation) -> Example:
        """Answers share a sequence for as long as each prompt begins with all that came before."""
        sequences: list[tuple[list[int], list[bool]]] = []
        truncated, first_length = False, 0
        for number, (prompt, answer) in enumerate(self._exchanges(row), 1):
            first_length = first_length or len(prompt)
            if truncated := len(prompt) - first_length >= self.max_length:
                break
            if number > MAX_ANSWERS:
                raise DataError(f"over {MAX_ANSWERS} of its answers fit in max-length. Divide it")
            marks: list[bool] = []
            if sequences and prompt[: len(sequences[-1][0])] == sequences[-1][0]:
                marks = sequences.pop()[1]
            marks += [False] * (len(prompt) - len(marks)) + [True] * len(answer)
            sequences.append((prompt + answer, marks))
        truncated |= any(len(ids) > self.max_length for ids, _ in sequences)
        fitted = [self._fit(np.array(ids), np.array(marks)) for ids, marks in sequences]
        return Example([i for i, _ in fitted], [m for _, m in fitted], truncated=truncated)

    def _exchanges(self, row: Conversation) -> Iterator[tuple[list[int], list[int]]]:
        """For each answer to train on, the tokens that the model is served and those it writes."""
        turns = [turn | {"content": self._clip(turn["content"])} for turn in row.turns]
        for index, turn in enumerate(turns):
            if turn["role"] != "assistant" or turn.get("weight") == 0:
                continue
            prompt = self.chat.prompt(turns[:index], row.tools)
            answer = self.chat.answer(prompt, turns[: index + 1], row.tools)
            prompt, answer = self._clip(prompt), self._clip(answer)
            served, whole = self._tokens(prompt), self._tokens(prompt + answer)
            if whole[: len(served)] == served:
                yield served, whole[len(served) :]
            else:  # the prompt's last token has merged with the answer's first
                end = self.tokenizer.eos_token  # so that no space is put before the answer
                yield served, self._tokens(end + answer)[len(self._tokens(end)) :]

    def _tokens(self, text: str) -> list[int]:
        return self.tokenizer.encode(text, add_special_tokens=False)

    def _fit(self, ids: np.ndarray, marks: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Cut the prompt's middle, down to half the room, and then the end."""
        excess = len(ids) - self.max_length
        if excess <= 0:
            return ids, marks
        prompt = int(marks.argmax())
        kept = min(prompt, max(prompt - excess, self.max_length // 2))
        middle = slice(kept // 2, kept // 2 + prompt - kept)
        return np.delete(ids, middle)[: self.max_length], np.delete(marks, middle)[
            : self.max_length
        ]
