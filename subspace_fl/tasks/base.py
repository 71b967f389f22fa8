"""What all tasks have in common."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor


class Example(NamedTuple):
    """A tokenised row: one sequence, or one for each choice."""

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

    @abstractmethod
    def encode(self, rows: Sequence[Any]) -> list[Example]:
        """Tokenise rows of the task's type in `subspace_fl.rows`."""

    @abstractmethod
    def score(self, model: Model, examples: Sequence[Example]) -> Scores: ...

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

    def _encode_for_head(self, texts: Sequence[str | tuple[str, str]]) -> list[Example]:
        """Texts or pairs, as the tokenizer joins them. The longer of a pair is cut first."""
        encoded = self.tokenizer(
            list(texts), return_token_type_ids=True, return_attention_mask=False
        )
        examples = []
        for text, ids, types in zip(texts, encoded.input_ids, encoded.token_type_ids, strict=True):
            if truncated := len(ids) > self.max_length:
                cut = self.tokenizer(
                    [text], truncation=True, max_length=self.max_length, return_token_type_ids=True
                )
                ids, types = cut.input_ids[0], cut.token_type_ids[0]
            examples.append(Example([np.array(ids)], [np.array(types)], truncated=truncated))
        return examples


def pick_one(logits: Tensor, examples: Sequence[Example]) -> Scores:
    """Cross-entropy and accuracy of choosing among each row's logits."""
    targets = torch.tensor([row.target for row in examples]).to(logits.device, non_blocking=True)
    loss = torch.nn.functional.cross_entropy(logits, targets, reduction="sum")
    return Scores(loss, len(examples), (logits.argmax(1) == targets).sum(), logits)
