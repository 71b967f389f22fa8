"""A client's part in fitting the head: its loss and gradient, on features that are found once."""

import hashlib
from collections.abc import Sequence
from pathlib import Path

import torch
from safetensors.torch import load_file, save, save_file
from torch import Tensor

from subspace_fl.common.cache import cached
from subspace_fl.common.seeds import stream
from subspace_fl.data.store import Rows
from subspace_fl.experiment import Recipe
from subspace_fl.model.adapter import Adapter
from subspace_fl.model.forward import Example
from subspace_fl.model.hardware import memory_advice
from subspace_fl.model.lora import LoraModel
from subspace_fl.tasks.base.head import HeadTask
from subspace_fl.transport.messages import FEATURE_MEAN

MOST_NUMBERS = 2**25  # of a client's features, or of their logits
WEIGHT_UNIT = 1024  # rows, so that millions of large features still fit into a sum


def at(
    head: Adapter, recipe: Recipe, model: LoraModel, rows: Rows, *, by_rows: bool
) -> tuple[dict[str, float], Adapter]:
    """`FIT_VALUES`; and the means of the features, and of the output weight's gradient."""
    task = recipe.task
    assert isinstance(task, HeadTask)
    seen = _features(head, recipe, model, rows)
    features, (weight, *bias) = seen["features"], (head[name] for name in model.output_names)
    weight = weight.detach().requires_grad_()
    loss = task.losses(torch.nn.functional.linear(features, weight, *bias), seen["targets"]).mean()
    (gradient,) = torch.autograd.grad(loss, weight)
    examples, count = int(seen["examples"]), len(features)
    # Its share of the pooled loss, also where only some of its rows were read.
    share = count * len(rows.examples(task)) / examples / WEIGHT_UNIT if by_rows else 1
    square = features.norm(dim=1).double().square().mean().item()
    values = {"weight": share, "examples": examples, "features": count}
    values |= {"train_loss": share * loss.item(), "square": share * square}
    return values, {model.output_name: gradient, FEATURE_MEAN: features.mean(0, keepdim=True)}


def _features(head: Adapter, recipe: Recipe, model: LoraModel, rows: Rows) -> dict[str, Tensor]:
    """They are kept on disk, where a simulation's other workers and other runs find them."""
    task, width = recipe.task, max(head[model.output_name].shape)
    assert isinstance(task, HeadTask)
    most = recipe.schedule.max_local_examples * max(1, recipe.rules.num_server_rounds)

    def find(folder: Path) -> None:
        model.load(model.new_adapter(rank=1, seed=0) | head, lora_alpha=1)
        sample = _sample(task, rows.examples(task), most, MOST_NUMBERS // width, recipe.seed)
        with memory_advice():
            found = {"features": task.features(model, sample).cpu()}
        found["targets"] = torch.from_numpy(task.targets(sample))
        save_file(found | {"examples": torch.tensor(len(sample))}, folder / "features.safetensors")

    before_output = {name: t for name, t in head.items() if name not in model.output_names}
    subject = rows.store.name, hashlib.sha256(rows.indices.tobytes()).digest(), model.spec
    content = hashlib.sha256(save(before_output)).digest(), model.fingerprint, most, recipe.seed
    return cached(
        subject,
        (*content, task.labels, task.loss),
        find,
        lambda folder: load_file(folder / "features.safetensors"),
    )


def _sample(
    task: HeadTask, examples: Sequence[Example], most: int, most_features: int, seed: int
) -> list[Example]:
    sample, features = [], 0
    for index in stream(seed, "head").permutation(len(examples))[: most or None]:
        sample.append(examples[index])
        if (features := features + task.count(sample[-1])) >= most_features:
            break
    return sample
