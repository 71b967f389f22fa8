"""A node's folder: its keys, its pinned roster, and what its operator allows."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, Literal

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from pydantic import ConfigDict, Field, ValidationError

from subspace_fl.common import files, paths
from subspace_fl.common.errors import Refusal, UserError, listing, suggest
from subspace_fl.config.keys import DEPLOYED_EPSILON, RAW_TEXT, Policy, Privacy
from subspace_fl.config.run_config import (
    DEFAULTS,
    Config,
    key_name,
    keys_that,
    parse,
    read_toml,
    refuse_row_limits,
    with_absolute_paths,
)
from subspace_fl.privacy.masking import Member
from subspace_fl.privacy.roster import Roster, Strict

Positive = Annotated[float, Field(gt=0)]


class NodePolicy(Strict):
    """The table [policy] in node.toml. docs/deployment.md explains it."""

    model_config = ConfigDict(alias_generator=key_name)

    models: list[str] = []
    min_peers: Annotated[int, Field(ge=2)] | None = None
    allow_unmasked: bool = False
    epsilon: Positive | Literal["none"] = DEPLOYED_EPSILON  # of one run; "none" lifts these three
    delta: Positive = Privacy.delta
    budget: Positive = 8.0  # the most that the ε of all runs add up to
    max_message_megabytes: Positive = 1000
    max_disk_gigabytes: Positive = 20
    # The largest values that a run's config may have.
    most: dict[str, int] = {
        "rank": 256,
        "local-epochs": 100,
        "max-length": 8192,
        "max-new-tokens": 1024,
        "max-tokens-per-pass": 65536,
    }


@dataclass(frozen=True)
class Home:
    """It is read afresh for each message, so that an operator's edits need no restart."""

    path: Path

    @cached_property
    def _toml(self) -> dict[str, Any]:
        return read_toml(self.path / "node.toml")

    @property
    def name(self) -> str:
        return self._toml["name"]

    @property
    def server(self) -> str:
        return self._toml["server"]

    @cached_property
    def settings(self) -> dict[str, Any]:
        """The config keys that the operator sets."""
        given = {k: v for k, v in self._toml.items() if k not in ("name", "server", "policy")}
        return own_settings(given, self.path)

    @cached_property
    def policy(self) -> NodePolicy:
        try:
            policy = NodePolicy.model_validate(self._toml.get("policy", {}))
        except ValidationError as error:
            problem = error.errors()[0]
            raise UserError(
                f"node.toml, [policy], {problem['loc'][0]}: {problem['msg']}."
            ) from None
        if unknown := policy.most.keys() - NodePolicy().most.keys():
            raise UserError(f"node.toml: [policy.most] has no {listing(unknown)}.")
        return policy.model_copy(update={"most": NodePolicy().most | policy.most})

    @cached_property
    def signing_key(self) -> Ed25519PrivateKey:
        return Ed25519PrivateKey.from_private_bytes((self.path / "signing.key").read_bytes())

    @cached_property
    def member(self) -> Member:
        if not (file := self.path / "roster.json").exists():
            raise Refusal("its operator has pinned no roster yet (subspace-fl pin)")
        with files.reading(file):
            roster = Roster.model_validate_json(file.read_bytes())
        return Member(self.name, self.signing_key, roster, self.policy.min_peers or roster.majority)

    def config_for(self, run: Config) -> Config:
        """The run as this node carries it out, on its own data; or else a refusal."""
        own, policy, asked = self.settings, self.policy, run.as_dict()
        model = run.basics.model
        if "model" not in own and not (model in policy.models and paths.is_hub_id(model)):
            raise Refusal(f"its policy does not allow the model {model!r:.200}")
        if run.rules.secure_sum is False and not policy.allow_unmasked:
            raise Refusal("its policy does not allow secure-sum=false")
        unless_set = "" if run.basics.task == RAW_TEXT else run.basics.task
        if own.get("task", unless_set) != run.basics.task:
            raise Refusal(f"its data is not for the task {run.basics.task}")
        if own.get("rank", 1) > run.lora.rank:
            raise Refusal(f"its rank is above the run's, which is {run.lora.rank}")
        for key, most in policy.most.items():
            if asked[key] > most:
                raise Refusal(f"its policy does not allow {key} above {most}")
        refuse_row_limits(run)
        values = asked | {key: DEFAULTS[key] for key in keys_that(Policy.PRIVATE)}
        return parse(values | {"partitioner": "iid", "num-clients": 1} | own)

    def is_full(self) -> bool:
        used = sum(file.stat().st_size for file in self.path.rglob("*") if file.is_file())
        return used > self.policy.max_disk_gigabytes * 1e9


def own_settings(given: dict[str, Any], base: Path) -> dict[str, Any]:
    """An operator's config keys, checked, and with their paths counted from `base`."""
    allowed = keys_that(Policy.NODE)
    for key in given:
        if key not in allowed:
            raise UserError(f"A node's operator cannot set {key!r}. {suggest(key, allowed)}")
    if not given.get("data"):
        raise UserError("A node needs data.")
    config = with_absolute_paths(parse(given), base)
    return {key: config.given[key] for key in given}
