"""Running tokenised examples through the model, in passes of bounded size."""

import copy
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from subspace_fl.common.errors import UserError
from subspace_fl.model.fast.graphs import Graphs
from subspace_fl.model.fast.linear import FrozenWeight
from subspace_fl.model.fast.packing import Packing
from subspace_fl.model.fast.vocabulary import target_log_probs
from subspace_fl.model.hardware import to_device

DEFAULT_TOKENS_PER_PASS = {"cpu": 1024, "cuda": 8192}
ROUNDING = {torch.float32: 1e-4, torch.bfloat16: 0.05}  # relative, through a whole model


class Example(NamedTuple):
    """A tokenised row: one sequence, or one for each choice, answer or window."""

    ids: list[np.ndarray]
    marks: list[np.ndarray]  # per token: its type for a head, or 1 where a causal model is scored
    target: int = 0  # the right class or choice
    truncated: bool = False
    tags: np.ndarray = np.zeros(0, int)  # several classes: the row's, or one for each word
    value: float = 0.0  # the right number, or what the run's reference model gave the row


class Scorer(Protocol):
    def head_logits(self, examples: Sequence[Example]) -> Tensor: ...

    def marked_log_probs(self, examples: Sequence[Example]) -> Tensor: ...


class Forward:
    """The two things that tasks ask of a model. With `packs`, it need not compute padding."""

    def __init__(
        self, model: Any, tokenizer: Any, *, max_tokens: int, packs: bool, graphs: Graphs | None
    ) -> None:
        self._model = model
        self._packs, self._graphs = packs, graphs
        self._pad_id = tokenizer.pad_token_id
        self._generates = model.can_generate()
        self._typed = "token_type_ids" in tokenizer.model_input_names and not self._generates
        if packs and self._generates:
            self._vocabulary = FrozenWeight(model.get_output_embeddings().weight)
        self.device: torch.device = model.device
        self.max_tokens = max_tokens or DEFAULT_TOKENS_PER_PASS[self.device.type]

    def passes(self, examples: Sequence[Example]) -> Iterator[list[int]]:
        """Positions in `examples`, in groups of similar length of at most `max_tokens` tokens.

        An example is never divided, so one that is longer has a pass to itself.
        """
        longest = [max(map(len, example.ids)) for example in examples]
        group: list[int] = []
        used = 0
        for index in sorted(range(len(examples)), key=lambda index: -longest[index]):
            example = examples[index]
            if group and used + self._cost(example, longest[group[0]]) > self.max_tokens:
                yield group
                group, used = [], 0
            group.append(index)
            used += self._cost(example, longest[group[0]])
        if group:
            yield group

    def tokens(self, example: Example) -> int:
        """How many it has in a packed row."""
        return sum(map(len, example.ids)) - self._shared(example) * (len(example.ids) - 1)

    def without_graphs(self) -> "Forward":
        """For a pass that hooks must see."""
        eager = copy.copy(self)
        eager._graphs = None
        return eager

    @torch.no_grad()
    def try_out(self, tokenizer: Any) -> bool:
        """Try a family that has no packed path. Returns whether its rows may share a pass.

        Some mix padding into real tokens, so that a row's score would depend on its neighbours.
        """
        self._model.eval()
        texts = [("one two three four", "five, " * repeats) for repeats in (4, 20)]
        if self._generates:
            tokens = tokenizer(" ".join(texts[1])).input_ids
            sequences = [tokens[: len(tokens) // 3], tokens]
        else:
            sequences = tokenizer(texts).input_ids
        short, long = (Example([np.array(ids)], [np.zeros(len(ids), int)]) for ids in sequences)
        part = self._by_token if self._generates else self._head
        (alone,) = self._run(part, [short], *self._grids([short])).float()
        padded, longer = self._run(part, [short, long], *self._grids([short, long])).float()
        rounding = ROUNDING.get(self._model.dtype, ROUNDING[torch.bfloat16]) * alone.norm()
        padded, longer = padded[: len(alone)], longer[: len(alone)]
        if self._generates and padded.dist(longer) > rounding:
            raise UserError(
                f"{self._model.config.model_type} models see the tokens that they are scored on, "
                "so they can only classify. Use a causal model."
            )
        if not (may_share := bool(padded.dist(alone) <= rounding)):
            self.max_tokens = 1
        return may_share

    def head_logits(self, examples: Sequence[Example]) -> Tensor:
        """The head's output for each sequence, or each padded token: (sequences, ..., outputs)."""
        return self._run(self._head, examples, *self._grids(examples)).float()

    def marked_log_probs(self, examples: Sequence[Example]) -> Tensor:
        """For each sequence, the summed log-probability of its marked tokens: (sequences,)."""
        ids, marks, real = self._grids(examples)
        sequence, position = np.nonzero(marks[:, 1:])
        targets = to_device(ids[sequence, position + 1], self.device)
        reads = to_device(sequence * ids.shape[1] + position, self.device)
        output = self._run(self._by_token, examples, ids, marks, real)
        output = output[:, : ids.shape[1]].flatten(0, 1)[reads]
        if self._packs:
            log_probs = target_log_probs(output, self._vocabulary, targets)
        else:
            log_probs = -cross_entropy(output.float(), targets, reduction="none")
        return sum_by_row(log_probs, reads, ids.shape)

    def _cost(self, example: Example, padded_length: int) -> int:
        return self.tokens(example) if self._packs else padded_length * len(example.ids)

    def _shared(self, example: Example) -> int:
        """How many tokens of context a causal model can run once for all of a row's choices."""
        return int(example.marks[0].argmax()) if self._generates and len(example.ids) > 1 else 0

    def _grids(self, examples: Sequence[Example]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The ids, the marks, and 1 where there is a token: each (sequences, length)."""
        lengths = np.array([len(ids) for example in examples for ids in example.ids])
        real = np.arange(lengths.max()) < lengths[:, None]
        ids, marks = np.full(real.shape, self._pad_id), np.zeros(real.shape, np.int64)
        ids[real] = np.concatenate([part for example in examples for part in example.ids])
        marks[real] = np.concatenate([part for example in examples for part in example.marks])
        return ids, marks, real.astype(np.int64)

    def _run(
        self,
        part: Callable[[dict[str, Any]], Tensor],
        examples: Sequence[Example],
        ids: np.ndarray,
        marks: np.ndarray,
        real: np.ndarray,
    ) -> Tensor:
        grids = {"input_ids": ids, "attention_mask": real}
        if self._typed:
            grids["token_type_ids"] = marks
        if self._graphs and (shape := self._graphs.shape_for(*ids.shape)):
            for name, grid in grids.items():
                fill = self._pad_id if name == "input_ids" else 0
                wide = np.pad(grid, ((0, 0), (0, shape[1] - ids.shape[1])), constant_values=fill)
                grids[name] = np.resize(wide, shape)  # spare rows repeat the first ones
            return self._graphs(part, grids)[: len(ids)]
        inputs: dict[str, Any] = {key: to_device(grid, self.device) for key, grid in grids.items()}
        if self._packs:
            rows = [(len(example.ids), self._shared(example)) for example in examples]
            inputs["packing"] = Packing(real.sum(1), rows, self.device)
        return part(inputs)

    def _head(self, inputs: dict[str, Any]) -> Tensor:
        if type(self._model).__name__.endswith("ForMultipleChoice"):
            # These heads want (rows, choices, length). With one choice a row, rows may differ.
            inputs = {k: v[:, None] if isinstance(v, Tensor) else v for k, v in inputs.items()}
        cached = getattr(self._model.config.get_text_config(), "use_cache", False)
        return self._model(**inputs, **{"use_cache": False} if cached else {}).logits

    def _by_token(self, inputs: dict[str, Any]) -> Tensor:
        """The last hidden states or, on the plain path, the logits."""
        if self._packs:
            return self._model.base_model(**inputs, use_cache=False).last_hidden_state
        return self._model(**inputs, use_cache=False).logits


def sum_by_row(values: Tensor, places: Tensor, shape: Sequence[int]) -> Tensor:
    """Of values at these flat places in a grid. Adding by index is not deterministic on CUDA."""
    return values.new_zeros(shape[0] * shape[1]).index_copy(0, places, values).view(*shape).sum(1)
