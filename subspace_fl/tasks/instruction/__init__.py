"""Instruction tuning: the loss is on the assistant's tokens, and on the one that ends its turn."""

import copy
import math
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from subspace_fl.common.errors import DataError, UserError
from subspace_fl.model.forward import Example, Scorer
from subspace_fl.model.hardware import memory_advice
from subspace_fl.tasks.base import PrivateDefaults, Query, Scores, Task
from subspace_fl.tasks.instruction import columns
from subspace_fl.tasks.instruction.messages import Conversation, Turn, with_system
from subspace_fl.tasks.instruction.template import PLAIN_TEMPLATE, ChatFormat

if TYPE_CHECKING:
    from subspace_fl.model.lora import LoraModel
    from subspace_fl.model.pretrained import Pretrained

PROMPTS_AT_ONCE = 8
SAMPLES, SAMPLE_TOKENS = 3, 48
MAX_ANSWERS = 256  # within max-length: each one's prompt is rendered and tokenised anew


class Instruction(Task):
    private = PrivateDefaults(sample_rate=0.1)  # its rows are long, and each tells much
    takes = ("text", "pair", "system")
    card_note = "Prompt it through the chat template of the tokenizer in this folder."

    fit = staticmethod(columns.fit)
    parser = staticmethod(columns.parser)

    @staticmethod
    def row_for(query: Query) -> Conversation:
        asked = Turn(role="user", content="\n\n".join(filter(None, (query.text, query.pair))))
        return Conversation(with_system(query.system, [asked]))

    @staticmethod
    def tokenizer_for(base: "Pretrained", *, legacy: bool) -> Any:
        tokenizer = copy.copy(base.tokenizer)
        tokenizer.chat_template = tokenizer.chat_template or PLAIN_TEMPLATE
        return tokenizer

    @staticmethod
    def auto_class(base: "Pretrained") -> str:
        if not base.causal:
            raise UserError(
                f"Instruction tuning needs a model that generates text, and {base.name} is an "
                "encoder. Set model, to HuggingFaceTB/SmolLM2-135M-Instruct for example."
            )
        return "AutoModelForCausalLM"

    @cached_property
    def chat(self) -> ChatFormat:
        return ChatFormat(self.tokenizer, self.base_stop_ids)

    def encode(self, rows: Sequence[Conversation]) -> list[Example]:
        return [self._encode_chat(row) for row in rows]

    def pieces(self, example: Example) -> list[Example]:
        return [Example([i], [m]) for i, m in zip(example.ids, example.marks, strict=True)]

    def score(self, model: Scorer, examples: Sequence[Example]) -> Scores:
        pieces = [piece for example in examples for piece in self.pieces(example)]
        return Scores(-model.marked_log_probs(pieces), sum(map(self.count, examples)))

    def count(self, example: Example) -> int:
        return sum(int(marks[1:].sum()) for marks in example.marks)

    @staticmethod
    def metrics(sums: Mapping[str, float]) -> dict[str, float]:
        loss = sums["loss-sum"] / sums["count"]
        return {"loss": loss, "perplexity": math.exp(min(loss, 700))}  # exp overflows beyond

    def predict(
        self, model: "LoraModel", rows: Sequence[Conversation], new_tokens: int
    ) -> Iterator[tuple[dict[str, Any], Example]]:
        for start in range(0, len(rows), PROMPTS_AT_ONCE):
            prompts = list(map(self.encode_prompt, rows[start : start + PROMPTS_AT_ONCE]))
            answers = self.generate(model, [p.ids[0].tolist() for p in prompts], new_tokens)
            yield from zip(({"response": answer} for answer in answers), prompts, strict=True)

    def samples(self, model: "LoraModel", rows: Sequence[Example]) -> list[tuple[str, str, str]]:
        examples = [rows[index] for index in range(min(SAMPLES, len(rows)))]
        prompts = [row.ids[0][: row.marks[0].argmax()].tolist() for row in examples]
        references = [self.decode_answer(row.ids[0][row.marks[0] > 0].tolist()) for row in examples]
        answers = self.generate(model, prompts, SAMPLE_TOKENS)
        return list(zip(self.tokenizer.batch_decode(prompts), references, answers, strict=True))

    def prepare_export(self, merged: Any) -> None:
        merged.generation_config.eos_token_id = self.chat.stop_ids
        merged.generation_config.pad_token_id = self.tokenizer.pad_token_id

    @memory_advice()
    @torch.no_grad()
    def generate(self, model: "LoraModel", prompts: list[list[int]], new_tokens: int) -> list[str]:
        """Greedy answers to tokenised prompts, as one batch."""
        batch = self.tokenizer.pad({"input_ids": prompts}, padding_side="left", return_tensors="pt")
        length = batch["input_ids"].shape[1]
        output = model.module.eval().generate(
            **batch.to(model.device),
            max_new_tokens=max(1, min(new_tokens, model.pretrained.positions - length)),
            do_sample=False,
            eos_token_id=self.chat.stop_ids,
            pad_token_id=self.tokenizer.pad_token_id,
        )
        return [self.decode_answer(ids) for ids in output[:, length:].tolist()]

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
