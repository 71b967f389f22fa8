"""A config as a user writes it: flat keys, checked, with "auto" and paths still to be settled."""

import json
import os
import re
import tomllib
from collections.abc import Mapping
from dataclasses import Field as DataclassField
from dataclasses import dataclass, fields
from datetime import datetime
from functools import cache
from itertools import count
from pathlib import Path
from typing import Annotated, Any, get_args

import tomli_w
from pydantic import ConfigDict, Field, TypeAdapter, ValidationError

from subspace_fl.common.errors import Refusal, UserError, suggest
from subspace_fl.common.paths import is_hub_id
from subspace_fl.config import keys
from subspace_fl.config.keys import Policy, items


@dataclass(frozen=True)
class Config:
    basics: keys.Basics
    datasets: keys.Datasets
    reading: keys.Reading
    partitioning: keys.Partitioning
    method: keys.MethodKeys
    lora: keys.Lora
    schedule: keys.Schedule
    rules: keys.Rules
    loss: keys.Loss
    answers: keys.Answers
    privacy: keys.Privacy
    machine: keys.Machine
    output: keys.Output
    given: Mapping[str, Any]  # the keys that were set, as opposed to left at their defaults

    def as_dict(self) -> dict[str, Any]:
        """Every key, as Flower takes it. It has no lists, so they are strings."""
        return DEFAULTS | dict(self.given)

    def differs_from(self, other: "Config") -> list[str]:
        """The keys with another meaning: a list may be written in several ways."""
        ours, theirs = self.as_dict(), other.as_dict()
        return [key for key in KEYS if _typed(key, ours[key]) != _typed(key, theirs[key])]

    def replace(self, **changes: Any) -> "Config":
        return parse({**self.given, **{key_name(name): value for name, value in changes.items()}})

    def to_toml(self) -> str:
        return tomli_w.dumps(self.as_dict())


def key_name(attribute: str) -> str:
    return attribute.rstrip("_").replace("_", "-")


SECTIONS: dict[str, Any] = {part.name: part.type for part in fields(Config)[:-1]}
KEYS: dict[str, DataclassField] = {
    key_name(key.name): key for section in SECTIONS.values() for key in fields(section)
}
DEFAULTS = {name: "" if key.default == () else key.default for name, key in KEYS.items()}


def keys_that(policy: Policy) -> list[str]:
    return [name for name, key in KEYS.items() if policy in key.metadata["policy"]]


def parse(values: Mapping[str, Any]) -> Config:
    given, problems = {}, []
    for name, value in values.items():
        try:
            given[name] = checked(name, value)
        except UserError as error:
            problems.append(str(error))
    if problems:
        raise UserError("\n".join(problems))
    typed = {name: _typed(name, value) for name, value in (DEFAULTS | given).items()}
    sections = {
        part: section(**{key.name: typed[key_name(key.name)] for key in fields(section)})
        for part, section in SECTIONS.items()
    }
    config = Config(**sections, given=given)
    _check_together(config)
    return config


def with_absolute_paths(config: Config, base: Path, *, refusal: str = "") -> Config:
    """Paths count from `base`, and a file of labels is read.

    With a `refusal`, relative paths are errors.
    """
    values = config.as_dict()
    found = {
        name: value
        for name in keys_that(Policy.PATH)
        if (value := values[name]) not in ("", keys.DEMO)
        if not is_hub_id(value) or (base / value).exists()
    }
    found["output-dir"] = values["output-dir"] or _new_run_folder(base, config.method.strategy)
    labels = config.reading.labels
    if len(labels) == 1 and labels[0].lower().endswith(".txt"):
        found["labels"] = labels[0]
    for name, value in found.items():
        path = Path(value).expanduser()
        if refusal and not path.is_absolute():
            raise UserError(f"{name} is the relative path {value!r}, but {refusal}")
        found[name] = os.path.normpath(base / path)
    if "labels" in found:
        found["labels"] = _read_labels(Path(found["labels"]))
    return config.replace(**found)


def refuse_row_limits(config: Config) -> None:
    limit = next(filter(config.as_dict().get, ("max-train-rows", "max-eval-rows")), None)
    if limit and config.privacy.is_on:
        raise Refusal(
            f"{limit} cannot be set in a private deployment: one row would push out another"
        )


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


def convert(name: str, value: Any, kind: Any) -> Any:
    """A value as `kind`, which may be written as text."""
    try:
        if isinstance(value, bool) and bool not in (kind, *get_args(kind)):
            raise UserError(f"{name} cannot be {value!r}: this key is not a switch.")
        return _adapter(kind).validate_python(value)
    except ValidationError as error:
        problem = error.errors()[0]
        reason = problem["msg"][0].lower() + problem["msg"][1:] + "."
        if problem["type"] == "literal_error":
            reason = suggest(str(value), re.findall(r"'([^']+)'", problem["ctx"]["expected"]))
        raise UserError(f"{name} cannot be {value!r}: {reason}") from None


def checked(name: str, value: Any) -> Any:
    if name not in KEYS:
        hint = suggest(name, KEYS, otherwise="A method's own options go in strategy-options.")
        raise UserError(f"Unknown config key {name!r}. {hint}")
    if isinstance(value, dict):  # options, as a table
        value = [f"{option}={setting}" for option, setting in value.items()]
        value = value if any("," in option for option in value) else ",".join(value)
    if isinstance(value, list | tuple):
        value = json.dumps(value, ensure_ascii=False) if value else ""
    converted = convert(name, value, _flat_type(name))
    try:
        typed = _typed(name, converted)
        if check := KEYS[name].metadata["check"]:
            check(typed)
    except ValueError as error:
        raise UserError(
            f"{name} cannot be {value!r}: {error}{'.' * str(error)[-1].isalnum()}"
        ) from None
    return converted


def _typed(name: str, value: Any) -> Any:
    return tuple(items(value)) if KEYS[name].default == () else value


@cache
def _flat_type(name: str) -> Any:
    key = KEYS[name]
    limits = Field(**key.metadata["limits"])
    if float in get_args(key.type):  # or a word
        return Annotated[float, limits] | get_args(key.type)[1]
    if key.default == ():
        return str
    return Annotated[key.type, limits] if key.metadata["limits"] else key.type


@cache
def _adapter(kind: Any) -> TypeAdapter:
    return TypeAdapter(kind, config=ConfigDict(allow_inf_nan=False, coerce_numbers_to_str=True))


def _check_together(config: Config) -> None:
    partitioning = config.partitioning
    if config.output.resume and not config.output.output_dir:
        raise UserError("resume=true needs the output-dir of the run to go on with.")
    if partitioning.partitioner == "natural" and not partitioning.partition_by:
        raise UserError("partitioner='natural' needs partition-by, the column of clients.")
    if any(int(rank) > config.lora.rank for rank in partitioning.client_ranks):
        raise UserError("client-ranks may not exceed rank, which is the server's; raise rank.")


def _read_labels(file: Path) -> list[str]:
    try:
        return [line.strip() for line in file.read_text("utf-8-sig").splitlines() if line.strip()]
    except (OSError, UnicodeError) as error:
        raise UserError(f"labels: {file} cannot be read as UTF-8 text: {error}.") from None


def _new_run_folder(base: Path, strategy: str) -> str:
    stem = f"runs/{datetime.now():%Y%m%d-%H%M%S}-{strategy.rpartition(':')[2]}"
    names = (f"{stem}-{number}" if number > 1 else stem for number in count(1))
    return next(name for name in names if not (base / name).exists())
