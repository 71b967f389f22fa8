"""A run's `adapter/`: stock PEFT's files, with the tokenizer, the labels and a model card."""

import copy
import json
import tempfile
from pathlib import Path
from typing import Any

from safetensors.torch import save

from subspace_fl.common import files
from subspace_fl.config.keys import Policy
from subspace_fl.config.run_config import keys_that
from subspace_fl.experiment import Recipe
from subspace_fl.model.adapter import Adapter
from subspace_fl.model.lora import LoraModel
from subspace_fl.runs.folder import ADAPTER_WEIGHTS, RunFolder
from subspace_fl.tasks import task_class
from subspace_fl.tasks.base import Task


def write_description(folder: Path, recipe: Recipe, model: LoraModel) -> None:
    """All that stays the same from round to round."""
    folder.mkdir(exist_ok=True)
    lora = model.saved_config(recipe.lora.rank, recipe.lora.lora_alpha)
    lora.base_model_name_or_path, lora.inference_mode = recipe.model.model, True
    with tempfile.TemporaryDirectory() as scratch:
        lora.save_pretrained(scratch)
        save_tokenizer(Path(scratch), recipe.task)
        for file in Path(scratch).rglob("*.*"):
            (target := folder / file.relative_to(scratch)).parent.mkdir(exist_ok=True)
            files.write_whole(target, file.read_bytes())
    if recipe.task.labels:
        files.write_json(folder / "labels.json", recipe.task.labels)


def save_tokenizer(folder: Path, task: Task) -> None:
    tokenizer = copy.copy(task.tokenizer)
    tokenizer.model_max_length = task.max_length
    tokenizer.save_pretrained(folder)


def write_weights(folder: Path, task: Task, model: LoraModel, adapter: Adapter) -> None:
    tensors = model.pooling_weights() | model.frozen_extras() | task.as_saved(model, adapter)
    files.write_whole(folder / ADAPTER_WEIGHTS, save(tensors, {"format": "pt"}))


def write_reference(folder: RunFolder, reference: Adapter | None) -> None:
    """An empty one stands for the base model."""
    if reference is not None:
        files.write_whole(folder.reference_path, save(reference))


def read_reference(folder: RunFolder) -> Adapter | None:
    """What the run's loss compares with, unless that is the base model."""
    config = folder.config()
    if not (config.lora.init_adapter or folder.reference_path.exists()):
        return None
    if not task_class(config.basics.task).has_reference:
        return None
    return files.read_tensors(folder.reference_path) or None


def card_settings(recipe: Recipe, left_off: list[str]) -> dict[str, Any]:
    keys = recipe.config.as_dict() | {"data": Path(recipe.config.datasets.data).name}
    return {
        key: keys[key] for key in keys_that(Policy.CARD) if key not in left_off and keys[key] != ""
    }


def write_card(
    folder: Path,
    task: Task,
    model: LoraModel,
    settings: dict[str, Any],
    rounds: int,
    scores: dict[str, Any],
    protections: list[str],
) -> None:
    base, padding = model.spec.model, ""
    arguments = [repr(base), *[f"num_labels={task.outputs}"] * bool(task.outputs)]
    if not model.module.can_generate():
        arguments.append(
            "ignore_mismatched_sizes=True"
        )  # the adapter replaces any head that it has
        if task.causal:
            padding = (
                f"\nbase.config.get_text_config().pad_token_id = {task.tokenizer.pad_token_id}"
            )
    means = {k: v for k, v in scores.items() if isinstance(v, float) and "validation" not in k}
    card = (
        Path(__file__)
        .with_name("model_card.md")
        .read_text("utf-8")
        .format(
            base_line="" if Path(base).is_absolute() else f"base_model: {json.dumps(base)}\n",
            task=task.name,
            rounds=rounds,
            auto_class=model.spec.auto_class,
            arguments=", ".join(arguments),
            padding=padding,
            protections="".join(f"- {line}\n" for line in protections),
            note=task.card_note,
            settings=json.dumps(settings, indent=2),
            scores=json.dumps(means, indent=2),
        )
    )
    files.write_whole(folder / "README.md", card)
