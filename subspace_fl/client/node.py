"""A deployed node's side of a run: what its operator decides, and what may leave it."""

import hashlib
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tomli_w

from subspace_fl.common import paths
from subspace_fl.common.errors import DataError, UserError, suggest
from subspace_fl.config.keys import Policy
from subspace_fl.config.run_config import (
    DEFAULTS,
    Config,
    keys_that,
    parse,
    split_assignment,
    with_absolute_paths,
)
from subspace_fl.data.sources import find_sources

NAME = re.compile(r"\w[\w.-]{0,63}")
NODE_KEYS = ("name", *keys_that(Policy.NODE))


class NodeConfigError(UserError):
    """Says nothing of the node's files, so the server may see it."""


class DataChangedError(NodeConfigError):
    pass


def node_config(run: Config, operator: Mapping[str, Any]) -> Config:
    """The run as this node carries it out: on its own data, as one client."""
    _check_keys(operator)
    if "model" not in operator and (
        not paths.is_hub_id(run.basics.model) or Path(run.basics.model).exists()
    ):
        raise NodeConfigError("the run's model is a folder, so its --node-config must name a model")
    if int(operator.get("rank", 1)) > run.lora.rank:
        raise NodeConfigError(f"its rank is above the run's, which is {run.lora.rank}")
    values = run.as_dict() | {key: DEFAULTS[key] for key in keys_that(Policy.PRIVATE)}
    values |= {"partitioner": "iid", "num-clients": 1}
    values |= {key: value for key, value in operator.items() if key != "name"}
    return with_absolute_paths(parse(values), Path.cwd())


def check_same_data(run_id: str, name: str, digests: list[str], *, starting: bool) -> None:
    """Refuse to go on with a run on other data. The node keeps the digests: they never leave it."""
    memo = paths.cache_folder() / f"run-{hashlib.sha256(f'{run_id} {name}'.encode()).hexdigest()}"
    known, line = memo.read_text().splitlines() if memo.exists() else [], " ".join(digests)
    if line not in known:
        if known and not starting:
            raise DataChangedError("its data has changed since the run began")
        with memo.open("a") as file:
            file.write(f"{line}\n")


def public_reason(error: Exception) -> str:
    """What the server is told. Any message not known to be clean might quote a row."""
    if isinstance(error, NodeConfigError) or str(error).startswith("Out of memory."):
        return str(error)
    what = "its data cannot be used" if isinstance(error, DataError) else type(error).__name__
    return f"{what}; the node's own log has the details"


def node_config_file(assignments: list[str]) -> str:
    """KEY=VALUE settings as a file for --node-config, checked before the node starts."""
    operator = dict(map(split_assignment, assignments))
    _check_keys(operator)
    name = operator.pop("name")
    config = with_absolute_paths(parse(operator), Path.cwd())
    for location in filter(None, (config.datasets.data, config.datasets.eval_data)):
        find_sources(location)
    return tomli_w.dumps({"name": name} | {key: config.as_dict()[key] for key in operator})


def _check_keys(operator: Mapping[str, Any]) -> None:
    for key in operator:
        if key not in NODE_KEYS:
            raise NodeConfigError(f"unknown --node-config key {key!r}. {suggest(key, NODE_KEYS)}")
    if not NAME.fullmatch(str(operator.get("name", ""))) or not operator.get("data"):
        raise NodeConfigError("its --node-config needs data, and a name (letters, digits, - _ .)")
