"""What a comparison consists of, from a TOML file and flags."""

import hashlib
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any

from subspace_fl import paths
from subspace_fl.config import Config, items, parse, read_toml, split_assignment
from subspace_fl.errors import UserError, suggest
from subspace_fl.runs.folder import read_config
from subspace_fl.strategies import strategy_names

YARDSTICKS = ("centralized", "local-only")
FILE_KEYS = ("strategies", "seeds", "baseline", "extends", "config", "sweep", "vary", "variants")
OWN_KEYS = ("seed", "output-dir", "resume", "only-client")
VALIDATION_FRACTION = 0.1
# Runs that differ in these are scored on different validation rows, so they cannot be ranked.
NOT_TUNABLE = ("data", "eval-data", "validation-fraction", "eval-fraction", "task", "strategy")


@dataclass(frozen=True)
class Entry:
    """A row of the table."""

    name: str  # of the method, yardstick or variant
    varied: dict[str, Any]
    config: Config
    yardstick: str = ""

    @property
    def label(self) -> str:
        return f"{self.name} {describe(self.varied)}".strip()


@dataclass(frozen=True)
class Plan:
    entries: list[Entry]
    seeds: list[int]
    candidates: list[dict[str, Any]]  # the sweep's combinations; one empty one if there is none
    baseline: str

    def digest(self) -> str:
        """The same for the same shared settings, so that more methods or seeds join the folder."""
        shared = self.entries[0].config.replace(strategy="fedavg", output_dir="")
        return hashlib.sha256(shared.to_toml().encode()).hexdigest()[:8]


def describe(values: Mapping[str, Any]) -> str:
    return " ".join(f"{key}={value}" for key, value in values.items())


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
    for key in (*flags, *swept, *varied):
        if key in (*OWN_KEYS, "strategy") or (key in swept and key in (*NOT_TUNABLE, *varied)):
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
    entries = []
    for values in _combinations(varied):
        # Varying `extends` compares whole config files, such as one for each model.
        preset = extended({"extends": values["extends"]}) if "extends" in values else {}
        keys = {key: value for key, value in values.items() if key != "extends"}
        for name, own in rows.items():
            merged = (
                {"validation-fraction": VALIDATION_FRACTION} | preset | shared | own | flags | keys
            )
            yardstick = str(merged["strategy"]) if merged.get("strategy") in YARDSTICKS else ""
            config = parse(merged | ({"strategy": "fedavg"} if yardstick else {}))
            shown = {"config": Path(values["extends"]).stem} if preset else {}
            shown |= {key: config.as_dict()[key] for key in keys}
            entries.append(Entry(name, shown, paths.resolve(config, Path.cwd()), yardstick))

    candidates = [
        {key: parse(entries[0].config.given() | values).as_dict()[key] for key in values}
        for values in _combinations(swept)
    ]
    if swept and not all(entry.config.validation_fraction for entry in entries):
        raise UserError(
            "A sweep is decided on validation rows, so validation-fraction cannot be 0."
        )
    baseline = (
        baseline or written.get("baseline") or ("fedavg" if "fedavg" in rows else next(iter(rows)))
    )
    if baseline not in rows:
        raise UserError(f"The baseline {baseline!r} is not compared. {suggest(baseline, rows)}")
    chosen = items(seeds) or _as_list(written.get("seeds", [42, 43, 44]))
    numbers = list(dict.fromkeys(parse({"seed": seed}).seed for seed in chosen))
    if not numbers or len({entry.label for entry in entries}) < len(entries):
        raise UserError("A comparison needs at least one seed, and no value may stand twice.")
    return Plan(entries, numbers, candidates, baseline)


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
