"""A tag for each word, such as an entity's. A word is read at its first token."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from itertools import accumulate, chain, pairwise
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from subspace_fl.common.batching import in_batches
from subspace_fl.model.adapter import Adapter
from subspace_fl.model.forward import Example, Scorer, sum_by_row
from subspace_fl.tasks.base import Query, Scores, Wanted, on_device, tallies
from subspace_fl.tasks.base.features import in_place_of_logits
from subspace_fl.tasks.base.head import HeadTask
from subspace_fl.tasks.base.rows import plain, text_hash
from subspace_fl.tasks.base.windows import windows
from subspace_fl.tasks.token_classification import columns, entities
from subspace_fl.tasks.token_classification.columns import Words

if TYPE_CHECKING:
    from subspace_fl.model.lora import LoraModel
    from subspace_fl.model.pretrained import Pretrained

CONTEXT_SHARE = 8  # a window's inner edges are one in this many of its tokens each
MENTION_GROUPS = 4
WORDS_SHOWN = 60


class TokenClassification(HeadTask):
    has_tags = windowed = True
    pace, head_learning_rate = 3.0, 3e-2  # a batch has many words, and so a steady gradient
    head_decay = 0.1
    takes = ("text",)
    card_note = f"{HeadTask.card_note} Each word's tag is at its first token."

    fit = staticmethod(columns.fit)
    parser = staticmethod(columns.parser)

    @staticmethod
    def row_for(query: Query) -> Words:
        return Words(columns.WORD.findall(query.text))

    @staticmethod
    def classes_in(row: Words) -> Sequence[str]:
        return row.tags

    @staticmethod
    def group_of(row: Words) -> str:
        """Its first entity's type and, since there may be only one type, a part of its mentions."""
        for kind, start, end in entities.spans(list(map(entities.parts, row.tags))):
            mention = plain(" ".join(row.words[start:end]))
            return f"{kind} #{1 + text_hash(mention) % MENTION_GROUPS}"
        return "(none)"

    @staticmethod
    def tokenizer_for(base: "Pretrained", *, legacy: bool) -> Any:
        return base.word_tokenizer

    @classmethod
    def auto_class(cls, base: "Pretrained") -> str:
        return "AutoModelForTokenClassification"

    def encode(self, rows: Sequence[Words]) -> list[Example]:
        """Its `marks` are 1 at each word's first token, in the one window that scores the word."""
        examples = []
        for batch in in_batches(rows, lambda row: sum(map(len, row.words))):
            # As one text, so that the exported model meets the same tokens in a plain sentence.
            texts = [" ".join(row.words) for row in batch]
            found = self.tokenizer(texts, add_special_tokens=False, return_offsets_mapping=True)
            for row, ids, spans in zip(batch, found.input_ids, found.offset_mapping, strict=True):
                examples.append(self._windows(self._by_word(row.words, ids, spans), len(row.tags)))
        return examples

    def _by_word(self, words: Sequence[str], ids: list[int], spans: list[Any]) -> list[list[int]]:
        """Each word's tokens: at least one, and few enough that every window has a first one."""
        starts = list(accumulate(len(word) + 1 for word in words))
        edges = [0, *np.searchsorted([end for _, end in spans], starts)]  # a space begins a word
        unknown = [self.tokenizer.unk_token_id or self.tokenizer.pad_token_id]
        return [ids[start:end][: self.max_length // 2] or unknown for start, end in pairwise(edges)]

    def _windows(self, words: list[list[int]], tags: int) -> Example:
        ids = np.fromiter(chain.from_iterable(words), int)
        is_first = np.zeros(len(ids), int)
        is_first[[0, *accumulate(map(len, words[:-1]))]] = 1
        before, after = self._special_tokens
        room = self.max_length - len(before) - len(after)
        example = Example([], [], tags=np.arange(tags))
        for window, scored in windows(len(ids), room, *[room // CONTEXT_SHARE] * 2):
            if (marks := is_first[window] * scored).any():
                example.ids.append(np.concatenate([before, ids[window], after]))
                example.marks.append(np.pad(marks, (len(before), len(after))))
        return example

    @cached_property
    def _special_tokens(self) -> tuple[np.ndarray, np.ndarray]:
        """Those that the tokenizer puts before a text, and after it."""
        sample = self.tokenizer("a", return_special_tokens_mask=True)
        ids, own = (
            np.array(sample.input_ids),
            np.flatnonzero(np.equal(sample.special_tokens_mask, 0)),
        )
        return ids[: own[0]], ids[own[-1] + 1 :]

    def pieces(self, example: Example) -> list[Example]:
        """A window's `target` is the number of its first word."""
        edges = [0, *accumulate(int(marks.sum()) for marks in example.marks)]
        return [
            Example([ids], [marks], edges[k], tags=example.tags[edges[k] : edges[k + 1]])
            for k, (ids, marks) in enumerate(zip(example.ids, example.marks, strict=True))
        ]

    def count(self, example: Example) -> int:
        return sum(int(marks.sum()) for marks in example.marks)

    def show(self, example: Example, texts: Sequence[str]) -> list[str]:
        ids, firsts = example.ids[0], np.flatnonzero(example.marks[0])
        words = np.split(ids[: len(ids) - len(self._special_tokens[1])], firsts)[
            1 : 1 + WORDS_SHOWN
        ]
        tagged = zip(map(self.tokenizer.decode, words), example.tags, strict=False)
        return [f"  {' '.join(f'{word.strip()}/{self.labels[tag]}' for word, tag in tagged)!r}"]

    def _new_head(self, model: "LoraModel", *, gentle: bool) -> Adapter:
        return {model.output_name: torch.zeros(model.head[model.output_name].shape)}

    def features(self, model: "LoraModel", examples: Sequence[Example]) -> Tensor:
        pieces = [piece for example in examples for piece in self.pieces(example)]
        found: dict[int, Tensor] = {}
        with in_place_of_logits(model):
            for group in model.forward.passes(pieces):
                own = [pieces[index] for index in group]
                by_piece = _at_words(model.forward, own)[0].split(list(map(self.count, own)))
                found.update(zip(group, by_piece, strict=True))
        return torch.cat([found[index] for index in range(len(pieces))])

    def targets(self, examples: Sequence[Example]) -> np.ndarray:
        """−1 for a word that has no tag, or one that the run lacks."""
        tags = np.concatenate([example.tags for example in examples]).astype(int)
        return tags if len(tags) else np.full(sum(map(self.count, examples)), -1)

    def losses(self, logits: Tensor, targets: Tensor) -> Tensor:
        return cross_entropy(logits, targets, ignore_index=-1, reduction="none")

    def score(self, model: Scorer, examples: Sequence[Example]) -> Scores:
        """Its logits are (words, tags)."""
        logits, places, shape = _at_words(model, examples)
        losses = self.losses(logits, on_device(self.targets(examples), logits))
        return Scores(sum_by_row(losses, places, shape), logits)

    def _whole_rows(
        self, model: "LoraModel", rows: Sequence[Example]
    ) -> Iterator[tuple[int, Example, float, Tensor]]:
        """Each row with its number, its loss and its words' logits, once all its windows are in."""
        waiting: dict[int, tuple[Example, dict[int, tuple[float, Tensor]]]] = {}
        for numbers, pieces, scores in self.score_rows(model, rows):
            assert scores.logits is not None
            logits = scores.logits.cpu().split(list(map(self.count, pieces)))
            for number, piece, *part in zip(
                numbers, pieces, scores.losses.tolist(), logits, strict=True
            ):
                row, parts = waiting.get(number) or waiting.setdefault(number, (rows[number], {}))
                parts[piece.target] = part[0], part[1]
                if len(parts) == len(row.ids):
                    losses, in_order = zip(*map(parts.__getitem__, sorted(parts)), strict=True)
                    del waiting[number]
                    yield number, row, sum(losses), torch.cat(in_order)

    @cached_property
    def _kinds(self) -> list[str]:
        return list(dict.fromkeys(kind for _, kind in self._parts if kind))

    @cached_property
    def _parts(self) -> list[tuple[str, str]]:
        """Of each tag, with one spelling for a type; and last of an unknown tag."""
        parts = [*map(entities.parts, self.labels), ("O", "")]
        spellings = {kind.casefold(): kind for _, kind in parts}
        return [(prefix, spellings[kind.casefold()]) for prefix, kind in parts]

    def _entities(self, tags: Sequence[int]) -> Iterator[tuple[str, int, int]]:
        return entities.spans([self._parts[tag] for tag in tags])

    def judge(
        self, model: "LoraModel", rows: Sequence[Example]
    ) -> Iterator[tuple[int, tallies.Tally]]:
        """Row by row, since an entity may lie across two windows."""
        for number, row, loss, logits in self._whole_rows(model, rows):
            right, picked = (
                {(self._kinds.index(kind), *span) for kind, *span in self._entities(tags.tolist())}
                for tags in (row.tags, logits.argmax(1))
            )
            yield number, {"count": len(logits), "loss-sum": loss} | tallies.of_sets(right, picked)

    @cached_property
    def tally_names(self) -> Sequence[str]:
        return tallies.names(len(self._kinds), confused=False)

    @property
    def tally_length(self) -> float:
        return 3.0

    def metrics(self, sums: Mapping[str, float], noise: float = 0.0) -> dict[str, Any]:
        loss = sums["loss-sum"] / sums["count"]
        return {"loss": loss} | tallies.overall(sums, self._kinds, noise)

    def predict(
        self, model: "LoraModel", rows: Sequence[Words], wanted: Wanted
    ) -> Iterator[tuple[dict[str, Any], Example]]:
        examples = self.encode(rows)
        picks = {
            n: logits.argmax(1).tolist() for n, _, _, logits in self._whole_rows(model, examples)
        }
        for number, (words, _) in enumerate(rows):
            found = [
                {"type": kind, "text": " ".join(words[start:end]), "start": start, "end": end}
                for kind, start, end in self._entities(picks[number])
            ]
            tags = [self.labels[pick] for pick in picks[number]]
            yield {"tokens": words, "tags": tags, "entities": found}, examples[number]


def _at_words(model: Scorer, pieces: Sequence[Example]) -> tuple[Tensor, Tensor, Sequence[int]]:
    """The head's output at each word, the word's flat place in the padded batch, and its shape."""
    output = model.head_logits([Example(piece.ids, [0 * piece.marks[0]]) for piece in pieces])
    places = [k * output.shape[1] + np.flatnonzero(p.marks[0]) for k, p in enumerate(pieces)]
    reads = on_device(np.concatenate(places), output)
    return output.flatten(0, 1)[reads], reads, output.shape[:2]
