"""What tasks share that teach a model to write: the loss is on each sequence's marked tokens."""

import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

from subspace_fl.common.errors import UserError
from subspace_fl.model.forward import Example, Scorer
from subspace_fl.tasks.base import PrivateDefaults, Scores, Task
from subspace_fl.tasks.base.tallies import Tally

if TYPE_CHECKING:
    from subspace_fl.model.pretrained import Pretrained


class LanguageTask(Task):
    title: ClassVar[str]
    private = PrivateDefaults(sample_rate=0.1)  # its rows are long, and each tells much

    @classmethod
    def auto_class(cls, base: "Pretrained") -> str:
        if not base.causal:
            raise UserError(
                f"This is {cls.title}, which needs a model that generates text, and {base.name} is "
                "an encoder. Set model, to HuggingFaceTB/SmolLM2-135M-Instruct for example."
            )
        return "AutoModelForCausalLM"

    def pieces(self, example: Example) -> list[Example]:
        return [Example([i], [m]) for i, m in zip(example.ids, example.marks, strict=True)]

    def score(self, model: Scorer, examples: Sequence[Example]) -> Scores:
        pieces = [piece for example in examples for piece in self.pieces(example)]
        return Scores(-model.marked_log_probs(pieces))

    def count(self, example: Example) -> int:
        return sum(int(marks[1:].sum()) for marks in example.marks)

    def tally(self, scores: Scores, pieces: Sequence[Example]) -> list[Tally]:
        return [{} for _ in pieces]

    @property
    def tally_names(self) -> Sequence[str]:
        return ()

    @property
    def tally_length(self) -> float:
        return 0.0

    def metrics(self, sums: Mapping[str, float], noise: float = 0.0) -> dict[str, Any]:
        loss = sums["loss-sum"] / sums["count"]
        return {"loss": loss, "perplexity": math.exp(min(loss, 700))}  # exp overflows beyond
