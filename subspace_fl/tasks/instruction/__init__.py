"""Instruction tuning: the loss is on the assistant's tokens, and on the one that ends its turn."""

import copy
import math
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from subspace_fl.common.errors import DataError
from subspace_fl.config.keys import Reading
from subspace_fl.model.forward import Example
from subspace_fl.tasks.base import Parser, Query, Task, Wanted, generation
from subspace_fl.tasks.base.columns import Header
from subspace_fl.tasks.base.language import LanguageTask
from subspace_fl.tasks.base.tallies import Tally
from subspace_fl.tasks.instruction import answers, columns
from subspace_fl.tasks.instruction.messages import Conversation, Turn, with_system
from subspace_fl.tasks.instruction.template import PLAIN_TEMPLATE, ChatFormat

if TYPE_CHECKING:
    from subspace_fl.model.lora import LoraModel
    from subspace_fl.model.pretrained import Pretrained

ROWS_AT_ONCE = 256  # sorted by length for generation
SAMPLES, SAMPLE_TOKENS = 3, 48
MAX_ANSWERS = 256  # within max-length: each one's prompt is rendered and tokenised anew


class Instruction(LanguageTask):
    title, generates = "instruction tuning", True
    takes = ("text", "pair", "system")
    card_note = "Prompt it through the chat template of the tokenizer in this folder."

    fit = staticmethod(columns.fit)

    @staticmethod
    def parser(header: Header, reading: Reading, *, labelled: bool) -> Parser:
        return columns.parser(header, reading, labelled=labelled)

    @staticmethod
    def row_for(query: Query) -> Conversation:
        asked = Turn(role="user", content="\n\n".join(filter(None, (query.text, query.pair))))
        return Conversation(with_system(query.system, [asked]))

    @staticmethod
    def tokenizer_for(base: "Pretrained", *, legacy: bool) -> Any:
        tokenizer = copy.copy(base.tokenizer)
        tokenizer.chat_template = tokenizer.chat_template or PLAIN_TEMPLATE
        return tokenizer

    @classmethod
    def for_model(cls, base: "Pretrained") -> type[Task]:
        from subspace_fl.tasks.instruction.encoder_decoder import EncoderDecoder

        return EncoderDecoder if base.config.is_encoder_decoder else cls

    @cached_property
    def chat(self) -> ChatFormat:
        return ChatFormat(self.tokenizer, self.base_stop_ids)

    @property
    def _stop_ids(self) -> list[int]:
        return self.chat.stop_ids

    def encode(self, rows: Sequence[Conversation]) -> list[Example]:
        return [self._encode_chat(row) for row in rows]

    def judge_answers(
        self, model: "LoraModel", rows: Sequence[Example]
    ) -> Iterator[tuple[int, Tally]]:
        """Each answer of a chat, after the true earlier turns, unless max-length has cut it."""
        new_tokens, pattern = self.answers.max_new_tokens, self.answers.answer_pattern
        for start in range(0, len(rows) if new_tokens else 0, ROWS_AT_ONCE):
            asked = [
                (number, prompt, reference)
                for number in range(start, min(start + ROWS_AT_ONCE, len(rows)))
                for prompt, reference in self._exchanges_in(rows[number])
                if self._has_ended(reference)
            ]
            written = self.generate(model, [prompt for _, prompt, _ in asked], new_tokens)
            for (number, _, reference), ids in zip(asked, written, strict=True):
                texts = self.decode_answer(ids), self.decode_answer(reference)
                yield number, answers.judge(*texts, pattern, cut_off=not self._has_ended(ids))

    @property
    def tally_names(self) -> Sequence[str]:
        return ("generated", *answers.MEANS) if self.answers.max_new_tokens else ()

    @property
    def tally_length(self) -> float:
        return math.sqrt(3) if self.answers.max_new_tokens else 0.0

    def metrics(self, sums: Mapping[str, float], noise: float = 0.0) -> dict[str, Any]:
        return super().metrics(sums, noise) | answers.means(sums, noise)

    def predict(
        self, model: "LoraModel", rows: Sequence[Conversation], wanted: Wanted
    ) -> Iterator[tuple[dict[str, Any], Example]]:
        for start in range(0, len(rows), ROWS_AT_ONCE):
            prompts = list(map(self.encode_prompt, rows[start : start + ROWS_AT_ONCE]))
            written = self.generate(model, [p.ids[0].tolist() for p in prompts], wanted.new_tokens)
            for ids, prompt in zip(written, prompts, strict=True):
                mark = {} if self._has_ended(ids) else {"cut_off": True}
                yield {"response": self.decode_answer(ids), **mark}, prompt

    def samples(self, model: "LoraModel", rows: Sequence[Example]) -> list[tuple[str, str, str]]:
        asked = [next(self._exchanges_in(rows[index])) for index in range(min(SAMPLES, len(rows)))]
        written = self.generate(model, [prompt for prompt, _ in asked], SAMPLE_TOKENS)
        return [
            (
                self.tokenizer.decode(prompt),
                self.decode_answer(reference),
                self.decode_answer(ids) + ("" if self._has_ended(ids) else " [cut off]"),
            )
            for (prompt, reference), ids in zip(asked, written, strict=True)
        ]

    def prepare_export(self, merged: Any) -> None:
        merged.generation_config.eos_token_id = self._stop_ids
        merged.generation_config.pad_token_id = self.tokenizer.pad_token_id

    def generate(
        self, model: "LoraModel", prompts: list[list[int]], new_tokens: int
    ) -> list[list[int]]:
        return generation.generate(model, self.tokenizer, prompts, new_tokens, self._stop_ids)

    def encode_prompt(self, row: Conversation) -> Example:
        """The tokens after which the model answers. As in training, a long one loses its middle."""
        ids = self._tokens(self._clip(self.chat.prompt(row.turns, row.tools)))
        kept, marks = self._fit(np.array([*ids, 0]), np.arange(len(ids) + 1) == len(ids))
        return Example([kept[:-1]], [marks[:-1]], truncated=len(ids) >= self.max_length)

    def decode_answer(self, ids: Sequence[int]) -> str:
        """Generated tokens as text, without the template's own lead-in and from the stop on."""
        ids = list(ids)
        end = next((i for i, token in enumerate(ids) if token in self._stop_ids), len(ids))
        text = self.tokenizer.decode(ids[:end], skip_special_tokens=True)
        lead_in = self.tokenizer.decode(self._tokens(self.chat.lead_in), skip_special_tokens=True)
        return text.removeprefix(lead_in)

    def _has_ended(self, ids: Sequence[int]) -> bool:
        return any(token in self._stop_ids for token in ids)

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

    def _exchanges_in(self, example: Example) -> Iterator[tuple[list[int], list[int]]]:
        """Each answer's tokens, after all the tokens before it."""
        for ids, marks in zip(example.ids, example.marks, strict=True):
            edges = np.flatnonzero(np.diff(marks.astype(int), prepend=0, append=0))
            for start, end in edges.reshape(-1, 2):
                yield ids[:start].tolist(), ids[start:end].tolist()
