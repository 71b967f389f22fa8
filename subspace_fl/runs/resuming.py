"""What a run is made from: written down when it begins, and checked when it goes on."""

import io
import json
from dataclasses import dataclass
from importlib.metadata import version

import numpy as np

from subspace_fl import __version__
from subspace_fl.common import files
from subspace_fl.common.errors import UserError
from subspace_fl.config.keys import Policy
from subspace_fl.config.run_config import Config, keys_that
from subspace_fl.data.federated import FederatedData
from subspace_fl.model import fingerprint
from subspace_fl.privacy.accounting import Plan
from subspace_fl.runs.folder import RunFolder

LIBRARIES = ("flwr", "torch", "transformers", "peft")
PLANNED = {"num-server-rounds", "eval-every"}


@dataclass(frozen=True)
class Inputs:
    """Known by their content, so that each may move."""

    data: FederatedData | None  # None in a deployment
    base: bytes  # the base model's fingerprint
    digests: dict[str, str | None]
    plan: Plan | None = None


def check_unchanged(folder: RunFolder, config: Config, inputs: Inputs) -> None:
    """Refuse to resume with anything that alters the experiment."""
    if not folder.started:
        return
    about, stored = folder.about, folder.config()
    before, now = stored.as_dict(), config.as_dict()
    free = set(keys_that(Policy.RESUME))
    if not (before["init-adapter"] and now["init-adapter"]):
        free.remove("init-adapter")
    if stored.privacy.is_on:
        free -= PLANNED
    if inputs.data is None:  # an older deployment may have set columns, or need the masks off
        free |= {*keys_that(Policy.SIMULATED), "secure-sum"}
    changes = [
        f"{key} was {before[key]!r} and is now {now[key]!r}"
        for key in config.differs_from(stored)
        if key not in free
    ]
    if stored.privacy.is_on and PLANNED & set(config.differs_from(stored)):
        changes.append("a private run's noise is set for these. Go on with init-adapter instead")
    for key, digest in inputs.digests.items():
        # An older run did not record them all, and a starting adapter may be gone.
        known = key in ("data", "eval-data") or (digest and key in about["digests"])
        if known and digest != about["digests"].get(key):
            changes.append(f"the content of {key} has changed")
    if not fingerprint.match(inputs.base, bytes.fromhex(about["base-model"])):
        changes.append(f"model {config.basics.model} is not the one that the run began with")
    if config.rules.num_server_rounds < (done := folder.progress().get("round", 0)):
        changes.append(f"num-server-rounds is below the {done} rounds that are done")
    if (data := inputs.data) and not changes:
        split = data.describe_split()["counts"], len(data.evaluation)
        if split != (about["split"]["counts"], about["evaluation-rows"]):
            changes.append("its data now gives other rows. Go on with init-adapter instead")
    if changes:
        raise UserError(f"Cannot resume {folder.path}: {'; '.join(changes)}.")


def begin(folder: RunFolder, config: Config, inputs: Inputs, first_round: int) -> None:
    """Describe the run, and forget the metrics from `first_round` on, which come again."""
    repeatable, data = config.replace(output_dir="", resume=False), inputs.data
    if folder.started:
        about = folder.about
    else:
        about = {
            "format": folder.format,
            "id": folder.run_id,
            "versions": {"subspace-fl": __version__} | {name: version(name) for name in LIBRARIES},
            "digests": {key: digest for key, digest in inputs.digests.items() if digest},
            "base-model": inputs.base.hex(),
            "evaluation-rows": len(data.evaluation) if data else None,
            "client-count": len(data.client_sizes()) if data else None,
            "split": data and data.describe_split(),
            "plan": inputs.plan and inputs.plan.model_dump(),
        }
    about["config"] = repeatable.as_dict()
    files.write_json(folder.about_path, about)
    files.write_whole(folder.config_path, repeatable.to_toml())
    if data and not folder.trained_rows_path.exists():
        np.save(content := io.BytesIO(), np.union1d(data.inherited, data.training.hashes))
        files.write_whole(folder.trained_rows_path, content.getvalue())
    kept = (row for row in folder.metrics() if row["round"] < first_round)
    files.write_whole(folder.metrics_path, "".join(json.dumps(row) + "\n" for row in kept))
