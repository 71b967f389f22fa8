"""What all tasks have in common."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np
import tokenizers
import torch
import transformers
from torch import Tensor

from subspace_fl.batching import in_batches
from subspace_fl.errors import DataError

CHARACTERS_PER_TOKEN = 32  # far more than any text has on average


class Example(NamedTuple):
    """A tokenised row: one sequence, or one for each choice or each separately prompted answer."""

    ids: list[np.ndarray]
    marks: list[np.ndarray]  # per token: its type for a head, or 1 where a causal model is scored
    target: int = 0  # the right class or choice
    truncated: bool = False


@dataclass(frozen=True)
class Scores:
    loss: Tensor  # summed over `count` rows, or answer tokens
    count: int
    correct: Tensor | int = 0
    logits: Tensor | None = None  # (rows, classes or choices)


class Model(Protocol):
    def head_logits(self, examples: Sequence[Example]) -> Tensor: ...

    def marked_log_probs(self, examples: Sequence[Example]) -> Tensor: ...


@dataclass(frozen=True)
class Task(ABC):
    tokenizer: Any
    max_length: int
    causal: bool
    base_stop_ids: Sequence[int] = ()

    def digest(self) -> str:
        """Changes with anything about the tokenizer that can change a row's tokens."""
        tokenizer = self.tokenizer
        if backend := getattr(tokenizer, "backend_tokenizer", None):
            backend.no_truncation()  # these two are left over from the last call
            backend.no_padding()
            rules = backend.to_str()
        else:
            rules = repr((sorted(tokenizer.get_vocab().items()), tokenizer.init_kwargs))
        around = tokenizer.special_tokens_map, tokenizer.chat_template, self.base_stop_ids
        options = tokenizer.truncation_side, tokenizer.split_special_tokens, self.causal
        versions = transformers.__version__, tokenizers.__version__
        return hashlib.sha256(repr((rules, around, options, versions)).encode()).hexdigest()

    @abstractmethod
    def encode(self, rows: Sequence[Any]) -> list[Example]:
        """Tokenise rows of the task's type in `subspace_fl.rows`."""

    @abstractmethod
    def score(self, model: Model, examples: Sequence[Example]) -> Scores: ...

    def pieces(self, example: Example) -> list[Example]:
        """Parts of the example whose losses add up, and which need not share a pass."""
        return [example]

    def count(self, example: Example) -> int:
        """The example's share in a mean loss."""
        return 1

    @staticmethod
    def metrics(sums: Mapping[str, float]) -> dict[str, float]:
        """Means from the sums that `training.loop.evaluate` returns."""
        return {
            "loss": sums["loss-sum"] / sums["count"],
            "accuracy": sums["correct"] / sums["rows"],
        }

    def _clip(self, text: str) -> str:
        """A huge text's two ends, each far beyond `max_length`. All of it would take gigabytes."""
        kept = CHARACTERS_PER_TOKEN * self.max_length
        return text if len(text) <= 2 * kept else text[:kept] + text[-kept:]

    def _encode_for_head(self, rows: Sequence[tuple[str, ...]]) -> list[Example]:
        """Texts or pairs, as the tokenizer joins them. The longer of a pair is cut first."""
        clipped = (tuple(map(self._clip, row)) for row in rows)
        examples = []
        for batch in in_batches(clipped, lambda row: sum(map(len, row))):
            texts = [row if len(row) > 1 else row[0] for row in batch]
            encoded = self.tokenizer(texts, return_token_type_ids=True, return_attention_mask=False)
            for row, ids, types in zip(
                batch, encoded.input_ids, encoded.token_type_ids, strict=True
            ):
                if truncated := len(ids) > self.max_length:
                    cut = self.tokenizer(
                        *row,
                        truncation=True,
                        max_length=self.max_length,
                        return_token_type_ids=True,
                    )
                    ids, types = cut.input_ids, cut.token_type_ids
                if not ids:
                    raise DataError("the tokenizer finds no tokens in it")
                examples.append(Example([np.array(ids)], [np.array(types)], truncated=truncated))
        return examples


def pick_one(logits: Tensor, examples: Sequence[Example]) -> Scores:
    """Cross-entropy and accuracy of choosing among each row's logits."""
    targets = torch.tensor([row.target for row in examples]).to(logits.device, non_blocking=True)
    loss = torch.nn.functional.cross_entropy(logits, targets, reduction="sum")
    return Scores(loss, len(examples), (logits.argmax(1) == targets).sum(), logits)
