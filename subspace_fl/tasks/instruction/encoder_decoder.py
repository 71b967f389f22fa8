"""Instruction tuning of T5 and its like: the encoder reads the prompt, and the decoder answers."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from subspace_fl.common.errors import DataError
from subspace_fl.model.forward import Example
from subspace_fl.tasks.instruction import MAX_ANSWERS, Instruction
from subspace_fl.tasks.instruction.messages import Conversation, Turn

if TYPE_CHECKING:
    from subspace_fl.model.pretrained import Pretrained

UNCARRIED = ("tool_calls", "reasoning_content")


class EncoderDecoder(Instruction):
    card_note = "Its input is the prompt as plain text, with a blank line between any parts."

    @staticmethod
    def tokenizer_for(base: "Pretrained", *, legacy: bool) -> Any:
        return base.tokenizer

    @classmethod
    def auto_class(cls, base: "Pretrained") -> str:
        return "AutoModelForSeq2SeqLM"

    @property
    def _stop_ids(self) -> list[int]:
        return [self.tokenizer.eos_token_id]

    def _encode_chat(self, row: Conversation) -> Example:
        """The prompt and the answer may each be `max-length` long."""
        if row.tools or any(key in turn for turn in row.turns for key in UNCARRIED):
            raise DataError("an encoder-decoder model has no place for tools or reasoning_content")
        taught = [
            place
            for place, turn in enumerate(row.turns)
            if turn["role"] == "assistant" and turn.get("weight") != 0
        ]
        if len(taught) > MAX_ANSWERS:
            raise DataError(f"it has over {MAX_ANSWERS} answers. Divide it")
        ids, marks, truncated = [], [], False
        for place in taught:
            prompt = self._prompt(row.turns[:place])
            answer = self.tokenizer(text_target=self._clip(row.turns[place]["content"])).input_ids
            truncated |= prompt.truncated or len(answer) > self.max_length
            ids.append(np.concatenate([prompt.ids[0], answer[: self.max_length]]))
            marks.append(np.arange(len(ids[-1])) >= len(prompt.ids[0]))
        return Example(ids, marks, truncated=truncated)

    def encode_prompt(self, row: Conversation) -> Example:
        return self._prompt(row.turns)

    def _prompt(self, turns: Sequence[Turn]) -> Example:
        """A long one loses its middle."""
        text = self._clip("\n\n".join(turn["content"] for turn in turns))
        ids, half = np.array(self.tokenizer(text).input_ids), self.max_length // 2
        kept = np.delete(ids, slice(half, half + max(0, len(ids) - self.max_length)))
        return Example([kept], [np.zeros_like(kept)], truncated=len(kept) < len(ids))

    def decode_answer(self, ids: Sequence[int]) -> str:
        return self.tokenizer.decode(ids, skip_special_tokens=True)
