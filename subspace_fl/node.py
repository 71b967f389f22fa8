"""A deployed node's side of a run: what its operator decides, and what may leave it."""

import hashlib
import re
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tomli_w

from subspace_fl import paths
from subspace_fl.config import DEFAULTS, Config, parse, split_assignment
from subspace_fl.data.sources import find_sources
from subspace_fl.errors import DataError, UserError, suggest

NAME = re.compile(r"\w[\w.-]{0,63}")
# The run config has no say in these: they choose what is read, and on which device.
OPERATOR_ONLY = (
    *("data", "data-config", "data-split", "eval-data", "eval-split", "encoding", "device"),
)
# The operator may override these.
OPERATOR_FIRST = (
    *("model", "rank", "precision", "quantize", "gradient-checkpointing", "max-tokens-per-pass"),
    *("skip-bad-rows", "answer-format", *(key for key in DEFAULTS if key.endswith("-column"))),
)
NODE_KEYS = ("name", *OPERATOR_ONLY, *OPERATOR_FIRST)


class NodeConfigError(UserError):
    """Says nothing of the node's files, so the server may see it."""


class DataChangedError(NodeConfigError):
    pass


def node_config(run: Config, operator: Mapping[str, Any]) -> Config:
    """The run as this node carries it out: on its own data, as one client."""
    _check_keys(operator)
    if "model" not in operator and (not paths.is_hub_id(run.model) or Path(run.model).exists()):
        raise NodeConfigError("the run's model is a folder, so its --node-config must name a model")
    if int(operator.get("rank", 1)) > run.rank:
        raise NodeConfigError(f"its rank is above the run's, which is {run.rank}")
    reset = (
        *OPERATOR_ONLY,
        "partition-by",
        "only-client",
        "pooled",
        "validation-fraction",
        "init-adapter",
    )
    values = run.as_dict() | {key: DEFAULTS[key] for key in reset}
    values |= {"partitioner": "iid", "num-clients": 1, "min-client-rows": 1}
    values |= {key: value for key, value in operator.items() if key != "name"}
    return paths.resolve(parse(values), Path.cwd())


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
    config = paths.resolve(parse(operator), Path.cwd())
    for location in filter(None, (config.data, config.eval_data)):
        find_sources(location)
    return tomli_w.dumps({"name": name} | {key: config.as_dict()[key] for key in operator})


def _check_keys(operator: Mapping[str, Any]) -> None:
    for key in operator:
        if key not in NODE_KEYS:
            raise NodeConfigError(f"unknown --node-config key {key!r}. {suggest(key, NODE_KEYS)}")
    if not NAME.fullmatch(str(operator.get("name", ""))) or not operator.get("data"):
        raise NodeConfigError("its --node-config needs data, and a name (letters, digits, - _ .)")


if __name__ == "__main__":  # a node's start script calls this
    try:
        print(node_config_file(sys.argv[1:]))
    except UserError as error:
        sys.exit(f"Error: {error}")
