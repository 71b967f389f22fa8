"""Starting a run from an existing PEFT adapter."""

import hashlib
import json
import math
from pathlib import Path
from typing import TYPE_CHECKING, Any

from subspace_fl.config import Config, items
from subspace_fl.console import log
from subspace_fl.errors import UserError, listing
from subspace_fl.runs import files
from subspace_fl.runs.folder import ADAPTER_WEIGHTS, RunFolder
from subspace_fl.runs.formats import History

if TYPE_CHECKING:
    from subspace_fl.adapter import Adapter
    from subspace_fl.training.model import LoraModel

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
    if not config.init_adapter:
        return config
    if folder and folder.checkpoint_path.exists():
        stored = folder.config().as_dict()
        adopted = {key: stored[key] for key in ("rank", "lora-alpha", "target-modules", "labels")}
        return config.replace(**adopted | config.given())
    saved = files.read_json(_file(config, "adapter_config.json"))
    if extras := _beyond_plain_lora(saved):
        raise UserError(
            f"init-adapter must be plain LoRA on the unchanged base model, but has {extras}."
        )
    names = files.tensor_names(_file(config, ADAPTER_WEIGHTS))
    layers = [name.partition(".lora_A.")[0] for name in names if ".lora_A." in name]
    settings = {
        "rank": saved["r"],
        "lora-alpha": saved["lora_alpha"]
        * (math.sqrt(saved["r"]) if saved.get("use_rslora") else 1),
        "target-modules": json.dumps([name.removeprefix("base_model.model.") for name in layers]),
    }
    for key, value in settings.items():
        asked = config.given().get(key, value)
        if items(asked) != items(value) if isinstance(value, str) else asked != value:
            raise UserError(
                f"{key} differs from init-adapter's. Leave it unset to use the adapter's."
            )
    if not config.labels and (labels := _labels(config)):
        settings["labels"] = json.dumps(labels, ensure_ascii=False)
    log.info("%-10s %s, rank %d", "start", config.init_adapter, saved["r"])
    return config.replace(**settings)


def digest(config: Config) -> str | None:
    """Of the adapter's weights, if they are where the config says."""
    weights = _folder(config) / ADAPTER_WEIGHTS
    there = config.init_adapter and weights.is_file()
    return hashlib.sha256(weights.read_bytes()).hexdigest() if there else None


def history(config: Config) -> History:
    """The rows that the adapter has trained on, as far as its run's folder tells."""
    from subspace_fl.experiment import prepare

    if not config.init_adapter:
        return History()
    run = RunFolder(_folder(config).parent)
    if run.trained_rows_path.exists():
        return History(trained_rows=run.history().trained_rows)
    if run.started and run.about["digests"]:  # an older run, which kept no list
        try:
            data = prepare(run.config(), run.history()).data
            if data.store.digest == run.about["digests"]["data"]:
                return History(trained_rows=data.training.hashes)
        except UserError as error:
            log.warning("%-10s its run's data cannot be read: %s", "start", error)
    log.warning("%-10s which rows it trained on is not known; any of them inflate the scores", "")
    return History()


def load_onto(fresh: "Adapter", model: "LoraModel", config: Config, *, named: bool) -> "Adapter":
    """The saved tensors, with a fresh head if the adapter has none for these classes.

    With `named`, the user gave `labels`, which name the classes of an adapter that does not.
    """
    from subspace_fl import heads

    _check_base(model, config)
    saved = {n: t.float() for n, t in files.read_tensors(_file(config, ADAPTER_WEIGHTS)).items()}
    if (labels := items(config.labels)) and model.output_name in saved:
        output = {name: saved.pop(name) for name in model.output_names if name in saved}
        count = len(output[model.output_name])
        candidates = _labels(config), labels * named, model.checkpoint.classes, range(count)
        names = next(list(map(str, names)) for names in candidates if len(names) == count)
        saved |= (kept := heads.keep_by_name(output, names, labels, of="init-adapter"))
        if not kept and not _labels(config):
            log.warning("%10s to keep it, set labels to its classes, in its order", "")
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


def _check_base(model: "LoraModel", config: Config) -> None:
    from subspace_fl.training import fingerprint

    run = RunFolder(_folder(config).parent)
    named = files.read_json(_file(config, "adapter_config.json")).get("base_model_name_or_path")
    if not run.started:
        if named and Path(named).name != Path(config.model).name:
            log.warning("%-10s init-adapter names another base model, %s", "start", named)
    elif not fingerprint.match(model.fingerprint, bytes.fromhex(run.about["base-model"])):
        raise UserError(
            f"init-adapter was trained on {named}, and {config.model} is another model."
        )


def _labels(config: Config) -> list[str]:
    if (file := _folder(config) / "labels.json").exists():
        return files.read_json(file)
    file = file.with_name("config.json")
    by_number = files.read_json(file).get("id2label", {}) if file.exists() else {}
    names = [by_number[number] for number in sorted(by_number, key=int)]
    return [] if "LABEL_0" in names else names


def _folder(config: Config) -> Path:
    folder = Path(config.init_adapter)
    return folder / "adapter" if (folder / "adapter").is_dir() else folder


def _file(config: Config, name: str) -> Path:
    if not (file := _folder(config) / name).is_file():
        raise UserError(
            f"init-adapter must be an adapter's or a run's folder, but {file} is missing."
        )
    return file
