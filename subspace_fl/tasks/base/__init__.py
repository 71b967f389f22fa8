"""What a task is: its columns, rows, head, loss, metrics and predictions."""

import enum
import hashlib
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from importlib.metadata import version
from typing import TYPE_CHECKING, Any, ClassVar, Literal, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from subspace_fl.common.batching import in_batches
from subspace_fl.common.errors import DataError, UserError
from subspace_fl.config.keys import Answers, Loss, Reading, Schedule
from subspace_fl.model.adapter import Adapter
from subspace_fl.model.forward import Example, Scorer
from subspace_fl.model.hardware import memory_advice
from subspace_fl.tasks.base.columns import Header
from subspace_fl.tasks.base.rows import Row
from subspace_fl.tasks.base.tallies import Tally, share

if TYPE_CHECKING:  # a wrong column is reported before Transformers is imported
    from subspace_fl.model.lora import LoraModel
    from subspace_fl.model.pretrained import Pretrained

CHARACTERS_PER_TOKEN = 32  # far more than any text has on average
EVALUATION_CHUNK = 4096  # rows held in memory, and sorted by length, at a time
Parser = Callable[[Sequence[Any]], Row]


class Fit(enum.IntEnum):
    """How well a file's columns fit a task. Above LIKELY, no lesser one is tried."""

    NO, UNSURE, POSSIBLE, LIKELY, NAMED, UNIQUE = range(6)  # one that is UNSURE is only suggested


class Query(NamedTuple):
    """One input from the command line."""

    text: str
    pair: str = ""
    choices: Sequence[str] = ()
    system: str = ""


class Wanted(NamedTuple):
    """What a prediction is to hold."""

    new_tokens: int
    top: int = 0  # the likeliest classes or choices to list


@dataclass(frozen=True)
class Scores:
    losses: Tensor  # one for each piece, summed over its answer's tokens if it has any
    logits: Tensor | None = None  # (rows, classes or choices)

    @property
    def loss(self) -> Tensor:
        return self.losses.sum()


class PrivateDefaults(NamedTuple):
    """How a task trains under differential privacy. docs/privacy.md has the reasons."""

    rounds: int = 30
    sample_rate: float = 0.2  # of the rows, in a round
    rate: float = 0.035  # over √(the model's width)
    head_rate: float = 0.015
    head_share: float = 0.1  # of a row's squared length
    momentum: float = 0.0


class HeadTrainer(Protocol):
    """A task's own way to train its output layer's `weight`, in place of AdamW."""

    weight: Tensor
    scorer: Scorer

    def step(self) -> None: ...


@dataclass(frozen=True)
class Task(ABC):
    tokenizer: Any
    max_length: int
    causal: bool
    base_stop_ids: Sequence[int] = ()
    labels: Sequence[str] = ()
    answers: Answers = field(default_factory=Answers)
    loss: Loss = field(default_factory=Loss)

    has_classes: ClassVar[bool] = False
    has_tags: ClassVar[bool] = False  # a row has any number of its classes
    has_values: ClassVar[bool] = False  # a row has a number, and the run a `label-range`
    has_reference: ClassVar[bool] = False  # the loss needs the starting adapter's `measure`
    generates: ClassVar[bool] = False  # answers that can be judged
    ranks: ClassVar[bool] = False  # a prediction can list the likeliest
    windowed: ClassVar[bool] = False  # each piece of a row is an example of its own in training
    reads_prose: ClassVar[bool] = False  # `.txt` files
    skew_by: ClassVar[Literal["group", "value", "topic"]] = "group"  # without `partition-by`
    signed_tallies: ClassVar[bool] = False  # a sum may be below zero
    head_learning_rate: ClassVar[float] = 0.0  # what "auto" stands for
    server_momentum: ClassVar[float] = 0.0
    fits_head: ClassVar[bool] = False  # by default
    refits_head: ClassVar[bool] = False  # a fitted one stands still, and is fitted again at the end
    faint_gradient: ClassVar[float] = 0.0  # with a fitted head, steps shrink below this length
    pace: ClassVar[float] = 1.0  # times the usual automatic `learning-rate`
    private: ClassVar[PrivateDefaults] = PrivateDefaults()
    takes: ClassVar[tuple[str, ...]] = ("text", "pair")  # of a `Query`
    card_note: ClassVar[str]

    @property
    def name(self) -> str:
        return type(self).__module__.split(".")[2].replace("_", "-")

    @classmethod
    def for_model(cls, base: "Pretrained") -> "type[Task]":
        if base.config.is_encoder_decoder:
            raise UserError(
                f"{base.name} is an encoder-decoder model, which serves only task='instruction'."
            )
        return cls

    # Columns and rows.

    @staticmethod
    @abstractmethod
    def fit(header: Header, reading: Reading) -> Fit: ...

    @staticmethod
    @abstractmethod
    def parser(header: Header, reading: Reading, *, labelled: bool) -> Parser:
        """Without `labelled`, as for predictions, labels and answers are not read."""

    @staticmethod
    @abstractmethod
    def row_for(query: Query) -> Row: ...

    @staticmethod
    def classes_in(row: Any) -> Sequence[str]:
        """By name. Until the store numbers them, an example's `tags` are places in this list."""
        return ()

    @staticmethod
    def group_of(row: Any) -> str:
        """Rows of one group are shared out between simulated clients by one skewed draw."""
        return ""

    # Tokens.

    @staticmethod
    def tokenizer_for(base: "Pretrained", *, legacy: bool) -> Any:
        """The one that trains, and is saved with the result."""
        return base.tokenizer

    @abstractmethod
    def encode(self, rows: Sequence[Any]) -> list[Example]: ...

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
        versions = version("transformers"), version("tokenizers")
        return hashlib.sha256(repr((rules, around, options, versions)).encode()).hexdigest()

    def show(self, example: Example, texts: Sequence[str]) -> list[str]:
        """Lines for `check`, from the text of each of the example's sequences."""
        return [f"  {text}" for text in texts]

    # The head.

    @classmethod
    @abstractmethod
    def auto_class(cls, base: "Pretrained") -> str:
        """The name of the Transformers class that gives this base model the task's head."""

    @property
    def outputs(self) -> int:
        """How many a classifier's last layer has, if the task has one."""
        return len(self.labels)

    def first_head(self, model: "LoraModel", schedule: Schedule, *, private: bool) -> Adapter:
        """Tensors that start better than the random ones of the adapter that is loaded."""
        return {}

    def adopt_head(self, model: "LoraModel", saved: Adapter, names: Sequence[str]) -> Adapter:
        """What this run can use of another's adapter, whose classes have these `names`."""
        return saved

    def as_saved(self, model: "LoraModel", adapter: Adapter) -> Adapter:
        """The adapter for stock PEFT, where it trains in another form."""
        return adapter

    def as_trained(self, model: "LoraModel", saved: Adapter) -> Adapter:
        """The reverse of `as_saved`."""
        return saved

    def head_trainer(
        self, model: "LoraModel", first: Iterator[Example], counts: np.ndarray, schedule: Schedule
    ) -> HeadTrainer | None:
        """`first` has a client's rows in their training order, and `counts` each class's."""
        return None

    def conditioner(self, model: "LoraModel") -> Callable[[Tensor], Tensor]:
        """For private training: a map of the output layer's gradients that no row has shaped."""
        return lambda gradients: gradients

    # The loss and the metrics.

    @abstractmethod
    def score(self, model: Scorer, examples: Sequence[Example]) -> Scores: ...

    def measure(self, model: Scorer, examples: Sequence[Example]) -> Tensor:
        """With `has_reference`: what the starting adapter gives here becomes each row's `value`."""
        raise NotImplementedError

    def pieces(self, example: Example) -> list[Example]:
        """Parts of the example whose losses add up, and which need not share a pass."""
        return [example]

    def count(self, example: Example) -> int:
        """The example's share in a mean loss."""
        return 1

    def tally(self, scores: Scores, pieces: Sequence[Example]) -> list[Tally]:
        """What each piece adds to an evaluation, beside its loss."""
        assert scores.logits is not None
        picks = scores.logits.argmax(1).tolist()
        return [self._tally_pick(p.target, pick) for p, pick in zip(pieces, picks, strict=True)]

    def judge(self, model: "LoraModel", rows: Sequence[Example]) -> Iterator[tuple[int, Tally]]:
        """All that the rows add to an evaluation, each part with its row's number."""
        for numbers, pieces, scores in self.score_rows(model, rows):
            found = zip(pieces, scores.losses.tolist(), self.tally(scores, pieces), strict=True)
            for number, (piece, loss, tally) in zip(numbers, found, strict=True):
                yield number, {"count": self.count(piece), "loss-sum": loss} | tally

    def judge_answers(
        self, model: "LoraModel", rows: Sequence[Example]
    ) -> Iterator[tuple[int, Tally]]:
        """Further tallies, each with its row's number, that only a last evaluation can afford."""
        return iter(())

    @property
    def tally_names(self) -> Sequence[str]:
        """The names in a tally that a client may send."""
        return ("correct",)

    @property
    def tally_length(self) -> float:
        """A private run cuts a row's tally, as a vector, to this length."""
        return 1.0

    def metrics(self, sums: Mapping[str, float], noise: float = 0.0) -> dict[str, Any]:
        """From `training.scoring`'s sums. Each tally has noise of this standard deviation."""
        accuracy = share(sums.get("correct", 0), sums["rows"])
        spread = {"accuracy_noise": math.hypot(1, accuracy) * noise / sums["rows"]} if noise else {}
        return {"loss": sums["loss-sum"] / sums["count"], "accuracy": accuracy, **spread}

    def score_rows(
        self, model: "LoraModel", rows: Sequence[Example]
    ) -> Iterator[tuple[list[int], list[Example], Scores]]:
        """All rows, pass by pass: its pieces' row numbers, the pieces, and their scores."""
        model.module.eval()
        for start in range(0, len(rows), EVALUATION_CHUNK):
            numbers = range(start, min(start + EVALUATION_CHUNK, len(rows)))
            pieces = [(number, piece) for number in numbers for piece in self.pieces(rows[number])]
            for group in model.forward.passes([piece for _, piece in pieces]):
                scored = [pieces[index][1] for index in group]
                with torch.no_grad(), memory_advice():
                    scores = self.score(model.forward, scored)
                yield [pieces[index][0] for index in group], scored, scores

    # Using the result.

    @abstractmethod
    def predict(
        self, model: "LoraModel", rows: Sequence[Any], wanted: Wanted
    ) -> Iterator[tuple[dict[str, Any], Example]]:
        """For each row, the prediction and the tokens that it was made from."""

    def samples(self, model: "LoraModel", rows: Sequence[Example]) -> list[tuple[str, str, str]]:
        """(prompt, reference, the model's answer) for a few rows, where scores say too little."""
        return []

    def prepare_export(self, merged: Any) -> None:  # noqa: B027
        """Put into a Transformers model's config what it needs in order to be served alone."""

    # For the tasks' own use.

    def _tally_pick(self, right: int, picked: int) -> Tally:
        return {"correct": int(right == picked)}

    def _logits(self, model: "LoraModel", examples: Sequence[Example]) -> list[Tensor]:
        found: dict[int, Tensor] = {}
        for numbers, _, scores in self.score_rows(model, examples):
            assert scores.logits is not None
            found.update(zip(numbers, scores.logits.cpu(), strict=True))
        return [found[number] for number in range(len(examples))]

    def _predict_picks(
        self,
        model: "LoraModel",
        rows: Sequence[Any],
        top: int,
        options: Callable[[Any], Sequence[dict[str, Any]]],
    ) -> Iterator[tuple[dict[str, Any], Example]]:
        """`predict`, where `options` describes what each of a row's logits stands for."""
        examples = self.encode(rows)
        for row, logits, example in zip(rows, self._logits(model, examples), examples, strict=True):
            own = options(row)
            ranked = logits[: len(own)].softmax(0).sort(descending=True, stable=True)
            chances, picks = (part[: max(1, top)].tolist() for part in ranked)
            listed = [own[k] | {"probability": p} for k, p in zip(picks, chances, strict=True)]
            yield listed[0] | ({"top": listed} if top else {}), example

    def _clip(self, text: str) -> str:
        """A huge text's two ends, each far beyond `max_length`. All of it would take gigabytes."""
        kept = CHARACTERS_PER_TOKEN * self.max_length
        return text if len(text) <= 2 * kept else text[:kept] + text[-kept:]

    def _encode_for_head(self, rows: Sequence[tuple[str, ...]]) -> list[Example]:
        """Texts or pairs, as the tokenizer joins them. The longer of a pair is cut first."""
        clipped = (tuple(map(self._clip, row)) for row in rows)
        options = {"return_token_type_ids": True, "return_attention_mask": False}
        examples = []
        for batch in in_batches(clipped, lambda row: sum(map(len, row))):
            whole = self.tokenizer([row if len(row) > 1 else row[0] for row in batch], **options)
            for row, ids, types in zip(batch, whole.input_ids, whole.token_type_ids, strict=True):
                if truncated := len(ids) > self.max_length:
                    cut = self.tokenizer(
                        *row, truncation=True, max_length=self.max_length, **options
                    )
                    ids, types = cut.input_ids, cut.token_type_ids
                if not ids:
                    raise DataError("the tokenizer finds no tokens in it")
                examples.append(Example([np.array(ids)], [np.array(types)], truncated=truncated))
        return examples


def on_device(values: Any, like: Tensor) -> Tensor:
    return torch.as_tensor(values).to(like.device, non_blocking=True)
