"""For a loss that compares with the run's starting adapter: what that gives each row."""

import hashlib
from dataclasses import replace
from pathlib import Path

import numpy as np
from safetensors.torch import save

from subspace_fl.common.cache import cached
from subspace_fl.data.store import Rows
from subspace_fl.experiment import Recipe
from subspace_fl.model.adapter import Adapter
from subspace_fl.model.lora import LoraModel
from subspace_fl.training import private


def attach(recipe: Recipe, model: LoraModel, rows: Rows, reference: Adapter | None) -> Rows:
    """The rows with their values, which are worked out once. The loaded adapter is put back.

    Without a `reference`, it is the base model.
    """
    if not recipe.task.has_reference:
        return rows

    def measure(folder: Path) -> None:
        loaded, alpha = model.read(), recipe.lora.lora_alpha
        model.load(reference or model.new_adapter(rank=1, seed=0), alpha)
        np.save(folder / "values.npy", private.measure_apart(model, recipe.task, rows))
        model.load(loaded, alpha)

    subject = rows.store.name, hashlib.sha256(rows.indices.tobytes()).digest(), model.spec
    content = hashlib.sha256(save(reference or {})).digest(), recipe.lora.lora_alpha
    values = np.zeros(len(rows.targets))
    values[rows.indices] = cached(
        subject, (*content, model.fingerprint), measure, lambda f: np.load(f / "values.npy")
    )
    return replace(rows, values=values)
