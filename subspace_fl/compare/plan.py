"""What a comparison consists of, from a TOML file and flags."""

import hashlib
import json
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any

from subspace_fl.common.errors import UserError, suggest
from subspace_fl.config.keys import Policy, items
from subspace_fl.config.run_config import (
    KEYS,
    Config,
    checked,
    keys_that,
    parse,
    read_toml,
    split_assignment,
    with_absolute_paths,
)
from subspace_fl.report.comparison import YARDSTICKS, describe, featured
from subspace_fl.report.table import check_columns
from subspace_fl.runs.folder import read_config
from subspace_fl.strategies import options_of, strategy_names

FILE_KEYS = (
    "strategies",
    "seeds",
    "baseline",
    "columns",
    "extends",
    "config",
    "sweep",
    "vary",
    "variants",
)
VALIDATION_FRACTION = 0.1
Keys = dict[str, Any]


@dataclass(frozen=True)
class Contender:
    """A row of the table."""

    name: str  # of the method, yardstick or variant
    varied: dict[str, Any]
    config: Config
    yardstick: str
    candidates: list[dict[str, Any]]  # those of the sweep's combinations that differ for its method
    own: dict[str, Any]  # the keys of a variant

    @property
    def label(self) -> str:
        return f"{self.name} {describe(self.varied)}".strip()


@dataclass(frozen=True)
class Plan:
    contenders: list[Contender]
    seeds: list[int]
    candidates: list[dict[str, Any]]  # the sweep's combinations; one empty one if there is none
    baseline: str
    columns: list[str]

    def adapted_by(self, personal: Contender) -> Contender:
        name = featured([other.name for other in self.contenders if not other.yardstick])
        return next(c for c in self.contenders if (c.name, c.varied) == (name, personal.varied))

    def digest(self) -> str:
        """The same for the same shared settings, so that more methods or seeds join the folder."""
        shared = self.contenders[0].config.replace(strategy="fedavg", output_dir="")
        return hashlib.sha256(shared.to_toml().encode()).hexdigest()[:8]


def slug(text: str) -> str:
    """A folder's name for a label; different labels get different names."""
    safe = re.sub(r"[^\w=.+-]", "_", text.replace(" ", "+")).lstrip(".")[:80]
    lossless = safe.replace("+", " ") == text
    return safe if lossless else f"{safe}-{hashlib.sha256(text.encode()).hexdigest()[:6]}"


def load_plan(
    file: Path | None,
    strategies: str = "",
    seeds: str = "",
    sweep: Iterable[str] = (),
    vary: Iterable[str] = (),
    assignments: Iterable[str] = (),
    baseline: str = "",
    columns: str = "",
) -> Plan:
    written = read_toml(file) if file else {}
    for key in written:
        if key not in FILE_KEYS:
            raise UserError(
                f"{file}: unknown key {key!r}; run config keys go under [config]. "
                f"{suggest(key, FILE_KEYS)}"
            )

    def extended(table: Mapping[str, Any]) -> dict[str, Any]:
        """A table's keys, on top of those of the run config file that it `extends`."""
        rest = dict(table)
        return (
            read_config(file.parent / rest.pop("extends")) if file and "extends" in rest else {}
        ) | rest

    shared = extended(
        {key: written[key] for key in written.keys() & {"extends"}} | written.get("config", {})
    )
    flags = dict(map(split_assignment, assignments))
    swept, varied = _axes(written.get("sweep", {}), sweep), _axes(written.get("vary", {}), vary)
    untunable = (*keys_that(Policy.UNTUNABLE), *varied)
    for key in (*flags, *swept, *varied):
        if key in keys_that(Policy.COMPARE) or (key in swept and key in untunable):
            raise UserError(
                f"compare cannot set or tune {key} this way; see subspace-fl compare --help."
            )

    names = items(strategies) or _as_list(written.get("strategies", []))
    variants = {name: extended(table) for name, table in written.get("variants", {}).items()}
    if names == ["all"]:
        names = [*strategy_names(), *YARDSTICKS]
    elif not names and not variants:
        names = ["subspace-reg", "fedavg"]
    rows = {name: {"strategy": name} for name in names} | variants
    if strategies:
        rows = {name: rows[name] for name in names}
    drafts = []
    for values in _combinations(varied):
        # Varying `extends` compares whole config files, such as one for each model.
        preset = extended({"extends": values["extends"]}) if "extends" in values else {}
        keys = {key: value for key, value in values.items() if key != "extends"}
        shown = {"config": Path(values["extends"]).stem} if preset else {}
        for name, own in rows.items():
            layers = {"validation-fraction": VALIDATION_FRACTION}, preset, shared, own, flags, keys
            merged = {key: value for layer in layers for key, value in _spread(layer).items()}
            drafts.append((name, shown | _as_read(keys), merged, own))
    candidates = [_as_read(_spread(values)) for values in _combinations(swept)]
    contenders = _contenders(drafts, candidates)
    if swept and not all(contender.config.datasets.validation_fraction for contender in contenders):
        raise UserError(
            "A sweep is decided on validation rows, so validation-fraction cannot be 0."
        )
    baseline = (
        baseline or written.get("baseline") or ("fedavg" if "fedavg" in rows else next(iter(rows)))
    )
    if baseline not in rows:
        raise UserError(f"The baseline {baseline!r} is not compared. {suggest(baseline, rows)}")
    chosen = items(seeds) or _as_list(written.get("seeds", [42, 43, 44]))
    numbers = list(dict.fromkeys(parse({"seed": seed}).basics.seed for seed in chosen))
    if not numbers or len({contender.label for contender in contenders}) < len(contenders):
        raise UserError("A comparison needs at least one seed, and no value may stand twice.")
    kinds = {contender.yardstick for contender in contenders}
    if "personal" in kinds and "" not in kinds:
        raise UserError("personal adapts a method's result. Add one, such as subspace-reg.")
    headings = check_columns(items(columns) or _as_list(written.get("columns", [])))
    return Plan(contenders, numbers, candidates, baseline, headings)


def with_keys(config: Config, keys: Mapping[str, Any]) -> Config:
    """In a comparison, a method's own options stand among the config keys."""
    options = dict(map(split_assignment, config.method.strategy_options))
    options |= {key: value for key, value in keys.items() if key not in KEYS}
    joined = {"strategy-options": dict(sorted(options.items()))} if options else {}
    return config.replace(**{key: value for key, value in keys.items() if key in KEYS} | joined)


def _contenders(
    drafts: list[tuple[str, Keys, Keys, Keys]], candidates: list[dict[str, Any]]
) -> list[Contender]:
    """From each row's name, varied values, keys and own keys.

    An option goes to the methods that have it.
    """
    named = {key for _, _, keys, _ in drafts for key in (*keys, *candidates[0])} - KEYS.keys()
    contenders, unclaimed = [], set(named)
    for name, varied, keys, variant in drafts:
        yardstick = str(keys["strategy"]) if keys.get("strategy") in YARDSTICKS else ""
        keys |= {"strategy": "fedavg"} if yardstick else {}
        config = parse({key: value for key, value in keys.items() if key in KEYS})
        options = named & options_of(config.method.strategy).keys() if named else set()
        unclaimed -= options
        config = with_keys(config, {key: keys[key] for key in options & keys.keys()})
        tuned = (KEYS.keys() | options) - ({"learning-rate"} if yardstick == "head-only" else set())
        own = [{k: v for k, v in found.items() if k in tuned} for found in candidates]
        for values in own:
            with_keys(config, values)  # a wrong one is reported before any run
        own = list({describe(values): values for values in own}.values())
        config = with_absolute_paths(config, Path.cwd())
        variant = {key: value for key, value in variant.items() if key != "strategy"}
        contenders.append(Contender(name, varied, config, yardstick, own, variant))
    parse(dict.fromkeys(unclaimed))  # names them as unknown
    return contenders


def _spread(keys: Mapping[str, Any]) -> dict[str, Any]:
    """With each of `strategy-options` as a key of its own."""
    rest = dict(keys)
    joined = parse({"strategy-options": rest.pop("strategy-options", "")})
    return dict(map(split_assignment, joined.method.strategy_options)) | rest


def _as_read(keys: Mapping[str, Any]) -> dict[str, Any]:
    """So that "1e-3" on the command line and 0.001 in a file name the same run."""
    found = {}
    for key, value in keys.items():
        if key in KEYS:
            value = checked(key, value)
        elif isinstance(value, str):
            with suppress(ValueError):
                value = json.loads(value)
        found[key] = value
    return found


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else items(str(value))


def _axes(written: Mapping[str, Any], flags: Iterable[str]) -> dict[str, list[Any]]:
    axes = {
        key: _as_list(v) for key, v in (dict(written) | dict(map(split_assignment, flags))).items()
    }
    for key, values in axes.items():
        if not values:
            raise UserError(f"{key} has no values to compare.")
    return axes


def _combinations(axes: Mapping[str, list[Any]]) -> list[dict[str, Any]]:
    return [dict(zip(axes, values, strict=True)) for values in product(*axes.values())]
