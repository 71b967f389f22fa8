"""Instruction tuning: the loss is on the assistant's tokens, and on the one that ends its turn."""

import math
from collections.abc import Mapping, Sequence
from functools import cached_property
from os.path import commonprefix

import numpy as np
from jinja2 import TemplateError

from subspace_fl.errors import DataError
from subspace_fl.rows import Conversation, Turn
from subspace_fl.tasks.base import Example, Model, Scores, Task

# For tokenizers that have no chat template. It is saved with the adapter and with an export.
PLAIN_TEMPLATE = (
    "{{ bos_token or '' }}{% for message in messages %}"
    "{{ '### ' + message['role'] | capitalize + ':\\n' + message['content'] }}"
    "{{ eos_token if message['role'] == 'assistant' else '\\n\\n' }}{% endfor %}"
    "{{ '### Assistant:\\n' if add_generation_prompt else '' }}"
)


class Instruction(Task):
    @property
    def chat_template(self) -> str:
        return (
            self.tokenizer.get_chat_template() if self.tokenizer.chat_template else PLAIN_TEMPLATE
        )

    def encode(self, rows: Sequence[Conversation]) -> list[Example]:
        texts = [self._render(row.turns) for row in rows]
        encoded = self.tokenizer(texts, add_special_tokens=False, return_offsets_mapping=True)
        examples = []
        for row, text, tokens, offsets in zip(
            rows, texts, encoded.input_ids, encoded.offset_mapping, strict=True
        ):
            ids, token_ends = np.array(tokens), np.array(offsets)[:, 1]
            marks = np.zeros(len(ids), bool)
            for start, end in self._answer_spans(row.turns, text):
                first = token_ends.searchsorted(start, "right")
                after = token_ends.searchsorted(end) + 1
                # Only white space may stand between an answer and the token that closes it.
                closers = np.flatnonzero(np.isin(ids[after : after + 3], self.stop_ids))
                stop = after + (closers[0] + 1 if len(closers) else 0)
                marks[first:stop] = True
            ids, marks = ids[:stop], marks[:stop]
            if ids[-1] not in self.stop_ids:
                ids, marks = np.append(ids, self.tokenizer.eos_token_id), np.append(marks, True)
            examples.append(self._fit(ids, marks))
        return examples

    def score(self, model: Model, examples: Sequence[Example]) -> Scores:
        return Scores(-model.marked_log_probs(examples).sum(), sum(map(self.count, examples)))

    def count(self, example: Example) -> int:
        return int(example.marks[0][1:].sum())

    @staticmethod
    def metrics(sums: Mapping[str, float]) -> dict[str, float]:
        loss = sums["loss-sum"] / sums["count"]
        return {"loss": loss, "perplexity": math.exp(min(loss, 700))}  # exp overflows beyond

    @cached_property
    def stop_ids(self) -> list[int]:
        """The end-of-text token, and the template's end-of-turn token where that is another."""
        answer = "\u2063answer"
        turns = [Turn(role="user", content="question"), Turn(role="assistant", content=answer)]
        closing = self.tokenizer.encode(
            self._render(turns).rpartition(answer)[2], add_special_tokens=False
        )
        added = self.tokenizer.added_tokens_decoder
        closers = [token for token in closing if token in added and added[token].content.strip()]
        return sorted({self.tokenizer.eos_token_id, *closers[:1]})

    def encode_prompt(self, turns: Sequence[Turn]) -> Example:
        """The tokens after which the model answers. As in training, a long one loses its middle."""
        ids = self.tokenizer.encode(self._render(turns, prompt=True), add_special_tokens=False)
        fitted = self._fit(np.array([*ids, 0]), np.arange(len(ids) + 1) == len(ids))
        return Example([fitted.ids[0][:-1]], [fitted.marks[0][:-1]], truncated=fitted.truncated)

    def _render(self, turns: Sequence[Turn], *, prompt: bool = False) -> str:
        try:
            return self.tokenizer.apply_chat_template(
                list(turns),
                chat_template=self.chat_template,
                tokenize=False,
                add_generation_prompt=prompt,
            )
        except TemplateError as error:
            raise DataError(f"the model's chat template refuses it: {error}") from error

    def _answer_spans(self, turns: Sequence[Turn], text: str) -> list[tuple[int, int]]:
        """Where in `text` each answer begins and ends, in characters."""
        spans = []
        for index, turn in enumerate(turns):
            if turn["role"] != "assistant":
                continue
            # Templates differ in how they render earlier turns, and some edit the content. What
            # changes when the answer is replaced is the answer.
            stand_in = Turn(role="assistant", content="\u2063")
            other = self._render([*turns[:index], stand_in, *turns[index + 1 :]])
            start = len(commonprefix([text, other]))
            end = len(text) - len(commonprefix([text[start:][::-1], other[start:][::-1]]))
            if end <= start or other == text:
                raise DataError("the model's chat template leaves out one of its answers")
            spans.append((start, end))
        return spans

    def _fit(self, ids: np.ndarray, marks: np.ndarray) -> Example:
        """Cut the prompt's middle, down to half the room, and then the end."""
        excess = len(ids) - self.max_length
        if excess > 0:
            prompt = int(marks.argmax())
            kept = min(prompt, max(prompt - excess, self.max_length // 2))
            middle = slice(kept // 2, kept // 2 + prompt - kept)
            ids, marks = (np.delete(part, middle)[: self.max_length] for part in (ids, marks))
        return Example([ids], [marks], truncated=excess > 0)
