"""Starting a run from an existing PEFT adapter."""

import hashlib
import json
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from subspace_fl import experiment
from subspace_fl.common import files
from subspace_fl.common.console import log
from subspace_fl.common.errors import UserError, listing
from subspace_fl.config.formats import History
from subspace_fl.config.keys import items
from subspace_fl.config.run_config import Config
from subspace_fl.model import fingerprint, pooling
from subspace_fl.model.adapter import Adapter
from subspace_fl.model.lora import PEFT_PREFIX, LoraModel
from subspace_fl.runs.folder import ADAPTER_WEIGHTS, RunFolder
from subspace_fl.tasks.base import Task

ADOPTED = ("rank", "lora-alpha", "target-modules", "pooling", "labels")
# Any other setting that is switched on may change what the tensors mean, so it is refused.
UNDERSTOOD = {
    *("peft_type", "peft_version", "task_type", "auto_mapping", "inference_mode", "revision"),
    *("base_model_name_or_path", "r", "lora_alpha", "lora_dropout", "use_rslora", "fan_in_fan_out"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern"),
    *("modules_to_save", "ensure_weight_tying", "eva_config", "runtime_config"),
    *("megatron_core", "qalora_group_size"),  # idle without megatron_config and use_qalora
}
# PiSSA, OLoRA, CorDA and LoftQ also change the base model's weights when they start.
PLAIN_VALUES: dict[str, list[Any]] = {
    "bias": ["none"],
    "init_lora_weights": [True, "gaussian", "eva", "orthogonal"],
}


def adopt_settings(config: Config, folder: RunFolder | None = None) -> Config:
    """The adapter decides the rank, the scale, the layers and the labels.

    A `folder` that has a checkpoint has all that already, and the adapter may be gone.
    """
    if not (location := config.lora.init_adapter):
        return config
    if folder and folder.checkpoint_path.exists():
        stored = folder.config().as_dict()
        return config.replace(**{k: stored[k] for k in ADOPTED if config.given.get(k, "") == ""})
    saved = files.read_json(_file(location, "adapter_config.json"))
    has_mean = pooling.is_in(saved)
    if has_mean:
        del saved["layer_replication"]
    if extras := _beyond_plain_lora(saved):
        raise UserError(
            f"init-adapter must be plain LoRA on the unchanged base model, but has {extras}."
        )
    names = files.tensor_names(_file(location, ADAPTER_WEIGHTS))
    layers = [name.partition(".lora_A.")[0] for name in names if ".lora_A." in name]
    settings = {
        "rank": saved["r"],
        "lora-alpha": saved["lora_alpha"]
        * (math.sqrt(saved["r"]) if saved.get("use_rslora") else 1),
        "target-modules": json.dumps([name.removeprefix(PEFT_PREFIX) for name in layers]),
        "pooling": "mean" if has_mean else "model",
    }
    for key, value in settings.items():
        asked = config.given.get(key, value)
        asked = value if asked in ("auto", "") else asked
        if items(asked) != items(value) if isinstance(value, str) else asked != value:
            raise UserError(
                f"{key} differs from init-adapter's. Leave it unset to use the adapter's."
            )
    if not config.reading.labels and (labels := _labels(location)):
        settings["labels"] = json.dumps(labels, ensure_ascii=False)
    log.info("%-10s %s, rank %d", "start", location, saved["r"])
    return config.replace(**settings)


def digest(location: str) -> str | None:
    """Of the adapter's weights, if they are where the config says."""
    weights = _folder(location) / ADAPTER_WEIGHTS
    there = location and weights.is_file()
    return hashlib.sha256(weights.read_bytes()).hexdigest() if there else None


def history(location: str) -> History:
    """The rows that the adapter has trained on, as far as its run's folder tells."""
    if not location:
        return History()
    run = RunFolder(_folder(location).parent)
    if run.trained_rows_path.exists():
        return History(trained_rows=run.history().trained_rows)
    if run.started and run.about["digests"]:  # an older run, which kept no list
        try:
            data = experiment.prepare(run.config(), run.history())[1]
            if data.store.digest == run.about["digests"]["data"]:
                return History(trained_rows=data.training.hashes)
        except UserError as error:
            log.warning("%-10s its run's data cannot be read: %s", "start", error)
    log.warning("%-10s which rows it trained on is not known; any of them inflate the scores", "")
    return History()


def load_onto(
    fresh: Adapter, location: str, model: LoraModel, task: Task, given_labels: Sequence[str]
) -> Adapter:
    """The saved tensors, with a fresh head if the adapter has none for these classes.

    The labels that the user gave name the classes of an adapter that does not.
    """
    _check_base(model, location)
    saved = {n: t.float() for n, t in files.read_tensors(_file(location, ADAPTER_WEIGHTS)).items()}
    saved = task.adopt_head(model, model.without_pooling(saved), _labels(location) or given_labels)
    frozen = model.frozen_extras()
    known = fresh | frozen
    if misfits := [n for n, t in saved.items() if n not in known or t.shape != known[n].shape]:
        raise UserError(f"init-adapter is for another model or task: {listing(misfits, 2)}.")
    # Every node already has the usual frozen pooler, so only another one must travel.
    return fresh | {n: t for n, t in saved.items() if n in fresh or not t.equal(frozen[n])}


def _beyond_plain_lora(saved: dict[str, Any]) -> str:
    if saved.get("peft_type") != "LORA":
        return f"peft_type={saved.get('peft_type')!r}"
    return ", ".join(
        f"{key}={value!r:.40}"
        for key, value in saved.items()
        if value and key not in UNDERSTOOD and value not in PLAIN_VALUES.get(key, ())
    )


def _check_base(model: LoraModel, location: str) -> None:
    run = RunFolder(_folder(location).parent)
    named = files.read_json(_file(location, "adapter_config.json")).get("base_model_name_or_path")
    if not run.started:
        if named and Path(named).name != Path(model.spec.model).name:
            log.warning("%-10s init-adapter names another base model, %s", "start", named)
    elif not fingerprint.match(model.fingerprint, bytes.fromhex(run.about["base-model"])):
        raise UserError(
            f"init-adapter was trained on {named}, and {model.spec.model} is another model."
        )


def _labels(location: str) -> list[str]:
    if (file := _folder(location) / "labels.json").exists():
        return files.read_json(file)
    file = file.with_name("config.json")
    by_number = files.read_json(file).get("id2label", {}) if file.exists() else {}
    names = [by_number[number] for number in sorted(by_number, key=int)]
    return [] if "LABEL_0" in names else names


def _folder(location: str) -> Path:
    folder = Path(location)
    return folder / "adapter" if (folder / "adapter").is_dir() else folder


def _file(location: str, name: str) -> Path:
    if not (file := _folder(location) / name).is_file():
        raise UserError(
            f"init-adapter must be an adapter's or a run's folder, but {file} is missing."
        )
    return file
