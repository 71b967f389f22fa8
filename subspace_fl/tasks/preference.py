"""Direct preference optimisation (Rafailov et al., arXiv 2305.18290).

A row's margin is log p(chosen) − log p(rejected), and its loss is −log σ(β·(margin − the starting
adapter's margin)).
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from torch import Tensor
from torch.nn.functional import logsigmoid

from subspace_fl.common.errors import DataError
from subspace_fl.config.keys import Reading
from subspace_fl.model.forward import Example, Scorer
from subspace_fl.tasks.base import Fit, Parser, Scores, Task, cells, on_device
from subspace_fl.tasks.base.columns import Header
from subspace_fl.tasks.base.tallies import Tally, share
from subspace_fl.tasks.instruction import Instruction, answers, columns, messages
from subspace_fl.tasks.instruction.messages import Conversation, Turn

if TYPE_CHECKING:
    from subspace_fl.model.pretrained import Pretrained

# The usual names, best first.
CHOSEN = ("chosen", "chosen_response", "response_chosen", "preferred_output", "preferred")
REJECTED = ("rejected", "rejected_response", "response_rejected", "non_preferred_output")
TIE = 1e-4  # rewards that differ by less differ by rounding
MARGIN_UNIT = 4.0  # so that a private run's bound on a tally leaves most margins whole


class Pair(NamedTuple):
    prompt: Conversation
    chosen: Turn
    rejected: Turn

    def inputs(self) -> list[str]:
        return self.prompt.inputs()

    def as_columns(self) -> dict[str, Any]:
        both = {"chosen": [self.chosen], "rejected": [self.rejected]}
        return {"prompt": self.prompt.turns, "tools": self.prompt.tools} | both


class Preference(Instruction):
    title, skew_by = "preference tuning", "topic"
    has_reference = signed_tallies = True
    server_momentum = 0.7

    @classmethod
    def for_model(cls, base: "Pretrained") -> type[Task]:
        Task.for_model(base)
        return cls

    @staticmethod
    def fit(header: Header, reading: Reading) -> Fit:
        if reading.rejected_column:
            return Fit.UNIQUE
        return Fit.LIKELY if set(REJECTED) & set(header.normal) and not reading.labels else Fit.NO

    @staticmethod
    def parser(header: Header, reading: Reading, *, labelled: bool) -> Parser:
        if not labelled:
            only_prompts = replace(reading, response_column="")
            return columns.parser(header, only_prompts, labelled=False, chats=True)
        chosen = header.require("response-column", reading.response_column, CHOSEN)
        rejected = header.require("rejected-column", reading.rejected_column, REJECTED)
        prompt = header.find("text-column", reading.text_column, columns.PROMPTS)
        ask = columns.prompt_reader(header, reading, prompt, chats=True)

        def parse(row: Sequence[Any]) -> Pair:
            (*before, better), (*other, worse) = (
                _answer(row[column], header.names[column]) for column in (chosen, rejected)
            )
            if before != other:
                raise DataError("its two chats differ before their last answer")
            asked = ask(row, before)
            if not asked.turns or asked.turns[-1]["role"] in ("system", "assistant"):
                raise DataError("it has no prompt before its answers. Set text-column")
            return Pair(asked, better, worse)

        return parse

    def encode(self, rows: Sequence[Pair]) -> list[Example]:  # type: ignore[override]
        return [self._encode_pair(row) for row in rows]

    def _encode_pair(self, row: Pair) -> Example:
        """Both answers follow the same prompt, which is cut to suit the longer."""
        earlier = [turn | {"weight": 0} for turn in row.prompt.turns]
        (prompt, chosen), (_, rejected) = (
            next(self._exchanges(Conversation([*earlier, answer], row.prompt.tools)))
            for answer in (row.chosen, row.rejected)
        )
        longer = np.array(prompt + max(chosen, rejected, key=len))
        fitted, marks = self._fit(longer, np.arange(len(longer)) >= len(prompt))
        kept = fitted[~marks]
        ids = [np.concatenate([kept, answer])[: self.max_length] for answer in (chosen, rejected)]
        scored = [np.arange(len(sequence)) >= len(kept) for sequence in ids]
        return Example(ids, scored, truncated=len(longer) > self.max_length)

    def show(self, example: Example, texts: Sequence[str]) -> list[str]:
        return [f"✓ {texts[0]}", f"✗ {texts[1]}"]

    def pieces(self, example: Example) -> list[Example]:
        return [example]

    def count(self, example: Example) -> int:
        return 1

    def measure(self, model: Scorer, examples: Sequence[Example]) -> Tensor:
        log_probs = model.marked_log_probs(examples)
        return log_probs[::2] - log_probs[1::2]

    def score(self, model: Scorer, examples: Sequence[Example]) -> Scores:
        """Its logits are the rewards' margins."""
        margins = self.measure(model, examples)
        rewards = self.loss.dpo_beta * (
            margins - on_device([row.value for row in examples], margins)
        )
        return Scores(-logsigmoid(rewards), rewards)

    def tally(self, scores: Scores, pieces: Sequence[Example]) -> list[Tally]:
        assert scores.logits is not None
        return [
            {"correct": int(r > TIE), "margin": r / MARGIN_UNIT} for r in scores.logits.tolist()
        ]

    @property
    def tally_names(self) -> Sequence[str]:
        return ("correct", "margin", *super().tally_names)

    @property
    def tally_length(self) -> float:
        return math.hypot(2, super().tally_length)

    def metrics(self, sums: Mapping[str, float], noise: float = 0.0) -> dict[str, Any]:
        return {
            "loss": sums["loss-sum"] / sums["count"],
            "reward_accuracy": share(sums.get("correct", 0), sums["rows"]),
            "reward_margin": MARGIN_UNIT * sums.get("margin", 0) / sums["rows"],
        } | answers.means(sums, noise)

    def _exchanges_in(self, example: Example) -> Iterator[tuple[list[int], list[int]]]:
        """A generated answer is held against the chosen one."""
        return super()._exchanges_in(Example(example.ids[:1], example.marks[:1]))


def _answer(cell: Any, name: str) -> list[Turn]:
    """An answer's text, or a chat that ends in it."""
    if not messages.is_chat(cell):
        return [Turn(role="assistant", content=cells.text(cell, name))]
    turns = messages.turns(cell)
    if not turns or turns[-1]["role"] != "assistant" or turns[-1].get("weight") == 0:
        raise DataError(f"{name!r} must end with an assistant's answer")
    return turns
