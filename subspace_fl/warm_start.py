"""Starting a run from an existing PEFT adapter."""

import json
import math
from pathlib import Path
from typing import TYPE_CHECKING

from subspace_fl.config import Config, items
from subspace_fl.console import log
from subspace_fl.errors import UserError, listing
from subspace_fl.runs.folder import ADAPTER_WEIGHTS

if TYPE_CHECKING:
    from subspace_fl.adapter import Adapter

UNSUPPORTED = ("use_dora", "rank_pattern", "alpha_pattern", "lora_bias", "layer_replication")


def adopt_settings(config: Config) -> Config:
    """The adapter decides the rank, the scale, the layers and the order of the labels."""
    if not config.init_adapter:
        return config
    from safetensors import safe_open

    saved = json.loads(_file(config, "adapter_config.json").read_text("utf-8"))
    extras = [key for key in UNSUPPORTED if saved.get(key)]
    if saved.get("peft_type") != "LORA" or extras:
        raise UserError(f"init-adapter must be plain LoRA, not {extras or saved.get('peft_type')}.")
    with safe_open(_file(config, ADAPTER_WEIGHTS), "numpy") as file:
        names = [name.removeprefix("base_model.model.") for name in file.keys()]  # noqa: SIM118
    settings = {
        "rank": saved["r"],
        "lora-alpha": saved["lora_alpha"]
        * (math.sqrt(saved["r"]) if saved.get("use_rslora") else 1),
        "target-modules": json.dumps(
            [n.partition(".lora_A.")[0] for n in names if ".lora_A." in n]
        ),
    }
    if (labels := _folder(config) / "labels.json").exists():
        settings["labels"] = labels.read_text("utf-8")
    for key, value in settings.items():
        asked = config.given().get(key, value)
        if items(asked) != items(value) if isinstance(value, str) else asked != value:
            raise UserError(
                f"{key} differs from init-adapter's. Leave it unset to use the adapter's."
            )
    log.info("%-10s %s, rank %d", "start", config.init_adapter, saved["r"])
    return config.replace(**settings)


def load_onto(fresh: "Adapter", frozen: "Adapter", config: Config) -> "Adapter":
    """The saved tensors, with a fresh head if the adapter has none."""
    from safetensors.torch import load_file

    saved = load_file(_file(config, ADAPTER_WEIGHTS))
    known = fresh | frozen
    if misfits := [n for n, t in saved.items() if n not in known or t.shape != known[n].shape]:
        raise UserError(
            f"init-adapter is for another model, task or labels: {listing(misfits, 2)}."
        )
    # Every node already has the usual frozen pooler, so only another one must travel.
    return fresh | {
        name: tensor.float()
        for name, tensor in saved.items()
        if name in fresh or not tensor.float().equal(frozen[name])
    }


def _folder(config: Config) -> Path:
    folder = Path(config.init_adapter)
    return folder / "adapter" if (folder / "adapter").is_dir() else folder


def _file(config: Config, name: str) -> Path:
    if not (file := _folder(config) / name).is_file():
        raise UserError(
            f"init-adapter must be an adapter's or a run's folder, but {file} is missing."
        )
    return file
