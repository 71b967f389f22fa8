"""The run config: every key, its default and its range. Importing this loads no model library."""

import io
import json
import re
import tomllib
from collections.abc import Mapping
from dataclasses import fields
from pathlib import Path
from typing import Annotated, Any, Literal, Self, TypeVar

import tomli_w
from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator, model_validator

from subspace_fl.errors import UserError, suggest
from subspace_fl.strategies import strategy_names

T = TypeVar("T")
Count = Annotated[int, Field(ge=0)]
Positive = Annotated[int, Field(ge=1)]
Weight = Annotated[float, Field(ge=0)]
Share = Annotated[float, Field(ge=0, lt=1)]

DEMO = "demo"
TRACKERS = ("tensorboard", "wandb")
# What "auto" stands for. A new classifier has far to go; a single score is easily upset.
BY_TASK: dict[str, dict[str, float]] = {
    "classification": {"head-learning-rate": 1e-2, "server-momentum": 0.7},
    "multiple-choice": {"head-learning-rate": 3e-4, "server-momentum": 0},
    "instruction": {"head-learning-rate": 0, "server-momentum": 0},
}


class Config(BaseModel):
    """docs/configuration.md explains each key. Flower has no lists, so they are strings here."""

    model_config = ConfigDict(
        alias_generator=lambda name: name.rstrip("_").replace("_", "-"),
        extra="forbid",
        frozen=True,
        allow_inf_nan=False,
        coerce_numbers_to_str=True,
    )

    model: Annotated[str, Field(min_length=1)] = "sentence-transformers/all-MiniLM-L6-v2"
    task: Literal["auto", "classification", "multiple-choice", "instruction"] = "auto"
    seed: Annotated[int, Field(ge=0, lt=2**63)] = 42

    data: Annotated[str, Field(min_length=1)] = DEMO
    data_config: str = ""
    data_split: str = "train"
    eval_data: str = ""
    eval_split: str = ""
    eval_fraction: Annotated[float, Field(gt=0, lt=1)] = 0.2
    validation_fraction: Share = 0.0
    max_train_rows: Count = 0
    max_eval_rows: Count = 0
    max_length: Count = 0
    encoding: str = "utf-8"
    skip_bad_rows: bool = False
    labels: str = ""
    text_column: str = ""
    pair_column: str = ""
    context_column: str = ""
    choices_column: str = ""
    label_column: str = ""
    response_column: str = ""
    messages_column: str = ""
    answer_format: Literal["auto", "index", "number", "letter", "text"] = "auto"

    partitioner: Literal["auto", "dirichlet", "iid", "natural", "files"] = "auto"
    partition_by: str = ""
    num_clients: Positive = 10
    dirichlet_beta: Annotated[float, Field(gt=0)] = 0.5
    min_client_rows: Positive = 1
    pooled: bool = False
    only_client: Annotated[int, Field(ge=-1)] = -1

    strategy: str = "subspace-reg"
    mu: Weight = 0.05
    mu_share: Weight = 0.0
    basis_alpha: Weight = 0.01
    lambda_: Weight = 1e-5
    init: Literal["orthonormal", "peft"] = "orthonormal"
    rotation: Annotated[float, Field(ge=0, le=1)] = 0.5

    rank: Positive = 8
    client_ranks: str = ""
    lora_alpha: Annotated[float, Field(gt=0)] = 16.0
    lora_dropout: Share = 0.0
    target_modules: str = ""
    init_adapter: str = ""

    local_epochs: Positive = 1
    max_local_examples: Count = 0
    batch_size: Positive = 8
    learning_rate: Weight | Literal["auto"] = "auto"
    head_learning_rate: Weight | Literal["auto"] = "auto"
    adam_beta1: Share = 0.9
    max_grad_norm: Weight = 1.0
    model_dropout: bool = False
    classifier: Literal["skew-aware", "plain"] = "skew-aware"

    num_server_rounds: Count = 10
    fraction_train: Annotated[float, Field(gt=0, le=1)] = 1.0
    sampling: Literal["turns", "random"] = "turns"
    server_momentum: Share | Literal["auto"] = "auto"
    averaging: Share = 0.7
    weighting: Literal["rows", "uniform"] = "rows"
    evaluation: Literal["auto", "central", "federated"] = "auto"
    eval_every: Count = 1
    min_nodes: Positive = 2
    min_replies: Count = 0
    round_timeout: Annotated[float, Field(gt=0)] = 3600.0
    max_failed_rounds: Positive = 3
    max_update_ratio: Weight = 10.0

    device: str = "auto"
    precision: Literal["auto", "float32", "bfloat16"] = "auto"
    quantize: bool = False
    gradient_checkpointing: bool = False
    max_tokens_per_pass: Count = 0
    fast_path: bool = True

    output_dir: str = ""
    resume: bool = False
    trackers: str = ""

    @field_validator("*", mode="before")
    @classmethod
    def _plain_value(cls, value: Any, info: Any) -> Any:
        kind = cls.model_fields[info.field_name].annotation
        if isinstance(value, bool) and kind is not bool:
            raise ValueError("this key is not a switch")
        return json.dumps(value, ensure_ascii=False) if isinstance(value, list) else value

    @field_validator("strategy")
    @classmethod
    def _known_strategy(cls, name: str) -> str:
        if name not in strategy_names() and not re.fullmatch(r"[\w.]+:\w+", name):
            raise ValueError(f"no such method. {suggest(name, strategy_names())}")
        return name

    @field_validator("encoding")
    @classmethod
    def _known_encoding(cls, name: str) -> str:
        try:
            io.TextIOWrapper(io.BytesIO(), name)
        except LookupError:
            raise ValueError("no such encoding. Try 'cp1252', 'utf-16' or 'shift_jis'") from None
        return name

    @field_validator("device")
    @classmethod
    def _known_device(cls, name: str) -> str:
        if not re.fullmatch(r"auto|cpu|cuda(:\d+)?", name):
            raise ValueError("choose 'auto', 'cpu', 'cuda' or one card, such as 'cuda:1'")
        return name

    @field_validator("labels", "target_modules", "trackers", "client_ranks")
    @classmethod
    def _valid_list(cls, text: str, info: Any) -> str:
        entries = items(text)
        for entry in entries:
            if info.field_name == "trackers" and entry not in TRACKERS:
                raise ValueError(f"no tracker {entry!r}. {suggest(entry, TRACKERS)}")
            if info.field_name == "client_ranks" and not (entry.isdecimal() and int(entry)):
                raise ValueError("list positive whole numbers, such as '2,4,8'")
        if info.field_name == "labels" and len(set(map(str.casefold, entries))) < len(entries):
            raise ValueError("a label stands twice")
        return text

    @model_validator(mode="after")
    def _keys_agree(self) -> Self:
        if self.resume and not self.output_dir:
            raise ValueError("resume=true needs the output-dir of the run to go on with")
        if 0 < self.max_length < 8:
            raise ValueError("max-length must be at least 8, or 0 for the model's limit")
        if 0 < self.max_update_ratio <= 1:
            raise ValueError("max-update-ratio must be above 1, or 0 to accept any update")
        if self.partitioner == "natural" and not self.partition_by:
            raise ValueError("partitioner='natural' needs partition-by, the column of clients")
        if any(rank > self.rank for rank in self.dealt_ranks):
            raise ValueError("client-ranks may not exceed rank, which is the server's; raise rank")
        return self

    @property
    def dealt_ranks(self) -> list[int]:
        return [int(rank) for rank in items(self.client_ranks)]

    @property
    def skew_aware(self) -> bool:
        return self.task == "classification" and self.classifier == "skew-aware"

    def as_dict(self) -> dict[str, Any]:
        return self.model_dump(by_alias=True)

    def given(self) -> dict[str, Any]:
        """The keys that were set, as opposed to left at their defaults."""
        return self.model_dump(by_alias=True, exclude_unset=True)

    def replace(self, **changes: Any) -> "Config":
        renamed = {name.rstrip("_").replace("_", "-"): value for name, value in changes.items()}
        return parse(self.given() | renamed)

    def with_task(self, task: str) -> "Config":
        """With the task settled, and the keys that were left to it."""
        values = self.as_dict()
        left = {key: value for key, value in BY_TASK[task].items() if values[key] == "auto"}
        return self.replace(task=task, **left)

    def build(self, kind: type[T], **extra: Any) -> T:
        """An instance of a dataclass, with the fields that share a key's name filled from here."""
        names = {field.name for field in fields(kind)} & set(type(self).model_fields)  # type: ignore[arg-type]
        return kind(**{name: getattr(self, name) for name in names} | extra)

    def to_toml(self) -> str:
        return tomli_w.dumps(self.as_dict())


def items(text: str) -> list[str]:
    """The entries of "a, b", or of a JSON list, which entries that hold commas need."""
    if text.lstrip().startswith("["):
        return [str(entry) for entry in json.loads(text)]
    return [entry.strip() for entry in text.split(",") if entry.strip()]


def parse(values: Mapping[str, Any]) -> Config:
    try:
        return Config.model_validate(dict(values))
    except ValidationError as error:
        first_by_key = {problem["loc"][:1]: problem for problem in reversed(error.errors())}
        raise UserError("\n".join(map(_explain, reversed(first_by_key.values())))) from None


def read_toml(file: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(file.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise UserError(f"Cannot read {file.absolute()}: {error.strerror}.") from None
    except ValueError as error:
        raise UserError(f"{file} is not valid TOML: {error}.") from None


def split_assignment(assignment: str) -> tuple[str, str]:
    key, equals, value = (part.strip() for part in assignment.partition("="))
    if not equals:
        raise UserError(f"Expected KEY=VALUE, not {assignment!r}.")
    quoted = re.fullmatch(r"""(["'])(.*)\1""", value)  # as `flwr run -c` wants strings
    return key, quoted[2] if quoted else value


def _explain(error: Any) -> str:
    reason = error["msg"].removeprefix("Value error, ").rstrip(".")
    end = "" if reason.endswith("?") else "."
    if not error["loc"]:
        return reason + end
    key, value = str(error["loc"][0]), error["input"]
    if error["type"] == "extra_forbidden":
        return f"Unknown config key {key!r}. {suggest(key, DEFAULTS)}"
    if error["type"] == "literal_error":
        valid = re.findall(r"'([^']+)'", error["ctx"]["expected"])
        return f"{key} cannot be {value!r}. {suggest(str(value), valid)}"
    return f"{key} cannot be {value!r}: {reason[0].lower()}{reason[1:]}{end}"


DEFAULTS = Config().as_dict()
