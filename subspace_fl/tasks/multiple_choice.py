"""Multiple choice. An encoder's head scores each (context, choice) pair; a causal model's score is
the mean log-probability of the choice's tokens. The loss is cross-entropy over the scores."""

from collections.abc import Sequence
from itertools import islice

import numpy as np
import torch

from subspace_fl.errors import DataError
from subspace_fl.rows import Question
from subspace_fl.tasks.base import Example, Model, Scores, Task, pick_one


class MultipleChoice(Task):
    def encode(self, rows: Sequence[Question]) -> list[Example]:
        return self._encode_continuations(rows) if self.causal else self._encode_pairs(rows)

    def score(self, model: Model, examples: Sequence[Example]) -> Scores:
        if self.causal:
            log_probs = model.marked_log_probs(examples)
            tokens = torch.tensor([int(marks.sum()) for row in examples for marks in row.marks])
            scores = log_probs / tokens.to(log_probs.device, non_blocking=True)
        else:
            scores = model.head_logits(examples)[:, 0]
        by_row = list(scores.split([len(row.ids) for row in examples]))
        logits = torch.nn.utils.rnn.pad_sequence(by_row, batch_first=True, padding_value=-torch.inf)
        return pick_one(logits, examples)

    def _encode_pairs(self, rows: Sequence[Question]) -> list[Example]:
        texts = [(row.context, choice) for row in rows for choice in row.choices]
        encoded = iter(self._encode_for_head(texts))
        examples = []
        for row in rows:
            pairs = list(islice(encoded, len(row.choices)))
            ids, marks = [pair.ids[0] for pair in pairs], [pair.marks[0] for pair in pairs]
            examples.append(Example(ids, marks, row.answer, any(pair.truncated for pair in pairs)))
        return examples

    def _encode_continuations(self, rows: Sequence[Question]) -> list[Example]:
        contexts = self.tokenizer([self._clip(row.context) for row in rows]).input_ids
        endings = [f" {self._clip(choice)}" for row in rows for choice in row.choices]
        encoded = iter(self.tokenizer(endings, add_special_tokens=False).input_ids)
        examples = []
        for row, context in zip(rows, contexts, strict=True):
            choices = list(islice(encoded, len(row.choices)))
            if not context or not all(choices):
                raise DataError("the tokenizer finds no tokens in the context or in a choice")
            longest = max(map(len, choices))
            # The context gives way first, from its start, but keeps up to half the room. So every
            # choice has tokens, after the same context.
            room = max(self.max_length - longest, self.max_length // 2)
            start = context[:1] if context[0] == self.tokenizer.bos_token_id else []
            kept = start + context[len(start) :][len(start) - room :]
            ids = [np.array(kept + choice)[: self.max_length] for choice in choices]
            marks = [np.arange(len(sequence)) >= len(kept) for sequence in ids]
            truncated = len(context) + longest > self.max_length
            examples.append(Example(ids, marks, row.answer, truncated))
        return examples
