"""An encoder-decoder model: a sequence's marked end is the decoder's, the rest the encoder's."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from subspace_fl.model.forward import ROUNDING, Example, Forward, sum_by_row
from subspace_fl.model.hardware import to_device


class TwoSided(Forward):
    def marked_log_probs(self, examples: Sequence[Example]) -> Tensor:
        sequences = [pair for row in examples for pair in zip(row.ids, row.marks, strict=True)]
        prompts, _, seen = self._grids([_plain(ids[marks == 0]) for ids, marks in sequences])
        answers, _, real = self._grids([_plain(ids[marks != 0]) for ids, marks in sequences])
        shifted = np.roll(answers, 1, axis=1)
        shifted[:, 0] = self._model.generation_config.decoder_start_token_id
        grids = {"input_ids": prompts, "attention_mask": seen, "decoder_input_ids": shifted}
        inputs = {name: to_device(grid, self.device) for name, grid in grids.items()}
        reads = to_device(np.flatnonzero(real), self.device)

        def without_padding(_: Any, states: tuple[Tensor]) -> Tensor:
            return states[0].flatten(0, 1)[None, reads]

        with self._model.get_output_embeddings().register_forward_pre_hook(without_padding):
            logits = self._model(**inputs, use_cache=False).logits[0]
        targets = to_device(answers[real == 1], self.device)
        losses = cross_entropy(logits.float(), targets, reduction="none")
        return -sum_by_row(losses, reads, answers.shape)

    @torch.no_grad()
    def try_out(self, tokenizer: Any) -> bool:
        self._model.eval()
        tokens = np.array(tokenizer("one two three four five, " * 6).input_ids)
        short, long = (
            Example([ids], [np.arange(len(ids)) >= len(ids) // 2]) for ids in (tokens[:8], tokens)
        )
        alone, padded = (self.marked_log_probs(rows)[0] for rows in ([short], [short, long]))
        may_share = bool(padded.isclose(alone, ROUNDING[self._model.dtype]))
        self.max_tokens = self.max_tokens if may_share else 1
        return may_share


def _plain(ids: np.ndarray) -> Example:
    return Example([ids], [np.zeros_like(ids)])
