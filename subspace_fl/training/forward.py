"""Running tokenised examples through the model, in passes of bounded size."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from subspace_fl.tasks.base import Example
from subspace_fl.training.fast.linear import FrozenWeight
from subspace_fl.training.fast.packing import Packing, to_device
from subspace_fl.training.fast.vocabulary import target_log_probs

DEFAULT_TOKENS_PER_PASS = {"cpu": 1024, "cuda": 8192}


class Forward:
    """The two things that tasks ask of a model. With `packs`, padding is never computed."""

    def __init__(self, model: Any, tokenizer: Any, *, packs: bool) -> None:
        self._model = model
        self._packs = packs
        self._pad_id = tokenizer.pad_token_id
        self._typed = "token_type_ids" in tokenizer.model_input_names
        self._generates = model.can_generate()
        if packs and self._generates:
            self._vocabulary = FrozenWeight(model.get_output_embeddings().weight)
        self.device: torch.device = model.device

    def passes(self, examples: Sequence[Example], max_tokens: int) -> Iterator[list[int]]:
        """Positions in `examples`, in groups of similar length of at most `max_tokens` tokens.

        An example is never divided, so one that is longer has a pass to itself.
        """
        limit = max_tokens or DEFAULT_TOKENS_PER_PASS[self.device.type]
        longest = [max(map(len, example.ids)) for example in examples]
        group: list[int] = []
        used = 0
        for index in sorted(range(len(examples)), key=lambda index: -longest[index]):
            example = examples[index]
            if group and used + self._cost(example, longest[group[0]]) > limit:
                yield group
                group, used = [], 0
            group.append(index)
            used += self._cost(example, longest[group[0]])
        if group:
            yield group

    def head_logits(self, examples: Sequence[Example]) -> Tensor:
        """The head's output for each sequence: (sequences, outputs)."""
        inputs, _, marks = self._inputs(examples)
        if self._typed:
            inputs["token_type_ids"] = to_device(marks, self.device)
        if type(self._model).__name__.endswith("ForMultipleChoice"):
            # These heads want (rows, choices, length). With one choice a row, rows may differ.
            inputs = {k: v[:, None] if isinstance(v, Tensor) else v for k, v in inputs.items()}
        return self._model(**inputs).logits.float()

    def marked_log_probs(self, examples: Sequence[Example]) -> Tensor:
        """For each sequence, the summed log-probability of its marked tokens: (sequences,)."""
        inputs, ids, marks = self._inputs(examples)
        sequence, position = np.nonzero(marks[:, 1:])
        targets = to_device(ids[sequence, position + 1], self.device)
        reads = to_device(sequence * ids.shape[1] + position, self.device)
        if self._packs:
            hidden = self._model.base_model(**inputs, use_cache=False).last_hidden_state
            log_probs = target_log_probs(hidden.flatten(0, 1)[reads], self._vocabulary, targets)
        else:
            logits = self._model(**inputs, use_cache=False).logits.flatten(0, 1)[reads]
            log_probs = -torch.nn.functional.cross_entropy(
                logits.float(), targets, reduction="none"
            )
        # Summing rows of a grid is deterministic on CUDA, which adding by index is not.
        return log_probs.new_zeros(ids.size).index_copy(0, reads, log_probs).view(ids.shape).sum(1)

    def _cost(self, example: Example, padded_length: int) -> int:
        if not self._packs:
            return padded_length * len(example.ids)
        return sum(map(len, example.ids)) - self._shared(example) * (len(example.ids) - 1)

    def _shared(self, example: Example) -> int:
        """How many tokens of context a causal model can run once for all of a row's choices."""
        return int(example.marks[0].argmax()) if self._generates and len(example.ids) > 1 else 0

    def _inputs(self, examples: Sequence[Example]) -> tuple[dict[str, Any], np.ndarray, np.ndarray]:
        lengths = np.array([len(ids) for example in examples for ids in example.ids])
        real = np.arange(lengths.max()) < lengths[:, None]
        ids, marks = np.full(real.shape, self._pad_id), np.zeros(real.shape, np.int64)
        ids[real] = np.concatenate([part for example in examples for part in example.ids])
        marks[real] = np.concatenate([part for example in examples for part in example.marks])
        inputs: dict[str, Any] = {
            "input_ids": to_device(ids, self.device),
            "attention_mask": to_device(real.astype(np.int64), self.device),
        }
        if self._packs:
            rows = [(len(example.ids), self._shared(example)) for example in examples]
            inputs["packing"] = Packing(lengths, rows, self.device)
        return inputs, ids, marks
