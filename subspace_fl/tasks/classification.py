"""Text classification, of single texts or pairs, through Transformers' classification head."""

from collections.abc import Sequence

from subspace_fl.rows import LabelledText
from subspace_fl.tasks.base import Example, Model, Scores, Task, pick_one


class Classification(Task):
    def encode(self, rows: Sequence[LabelledText]) -> list[Example]:
        # Targets are filled in later: classes have numbers only once every label is known.
        return self._encode_for_head(
            [(row.text, row.pair) if row.pair else row.text for row in rows]
        )

    def score(self, model: Model, examples: Sequence[Example]) -> Scores:
        return pick_one(model.head_logits(examples), examples)
