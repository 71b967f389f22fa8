"""A client's part in fitting the head: its loss and gradient, on features that are found once."""

import hashlib
import math
from collections.abc import Sequence
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from subspace_fl.common.cache import cached
from subspace_fl.common.errors import Refusal
from subspace_fl.common.seeds import stream
from subspace_fl.data.store import Rows
from subspace_fl.experiment import Recipe
from subspace_fl.model.adapter import Adapter, digest
from subspace_fl.model.forward import Example
from subspace_fl.model.hardware import memory_advice
from subspace_fl.model.lora import LoraModel
from subspace_fl.tasks.base.fittable import FittableTask
from subspace_fl.transport.messages import FEATURE_MEAN, Request

MOST_NUMBERS = 2**25  # of a client's features, or of their logits
UNUSED_DAYS = 0.25  # in the cache, where each run leaves its own
WEIGHT_UNIT = 1024  # rows, so that millions of large features still fit into a sum


def at(
    request: Request, recipe: Recipe, model: LoraModel, rows: Rows
) -> tuple[dict[str, float], Adapter]:
    """`FIT_VALUES`; and the means of the features, and of the output weight's gradient."""
    task = recipe.task
    assert isinstance(task, FittableTask) and request.fit and request.summing
    seen, by_rows = _features(request, recipe, model, rows), request.summing.by_rows
    features, (weight, *bias) = seen["features"], (request.fit[n] for n in model.output_names)
    weight = weight.detach().requires_grad_()
    loss = task.losses(torch.nn.functional.linear(features, weight, *bias), seen["targets"]).mean()
    (gradient,) = torch.autograd.grad(loss, weight)
    examples, count = int(seen["examples"]), len(seen["targets"])
    # Its share of the pooled loss, also where only some of its rows were read.
    share = count * len(rows.examples(task)) / examples / WEIGHT_UNIT if by_rows else 1
    square = features.norm(dim=1).double().square().mean().item()
    values = {"weight": share, "examples": examples, "features": count}
    values |= {"train_loss": share * loss.item(), "square": share * square}
    return values, {model.output_name: gradient, FEATURE_MEAN: features.mean(0, keepdim=True)}


def _features(request: Request, recipe: Recipe, model: LoraModel, rows: Rows) -> dict[str, Tensor]:
    """They are kept on disk, where a simulation's other workers and other runs find them."""
    task, sent = recipe.task, request.fit
    assert isinstance(task, FittableTask) and sent
    width = max(sent[model.output_name].shape)
    most = _most_examples(recipe, request.round)

    def find(folder: Path) -> None:
        if digest(sent, without=model.output_names) != request.fit_on:
            raise Refusal("its cache no longer has the features for the head's fit")
        model.load(model.new_adapter(rank=1, seed=0) | sent, recipe.lora.lora_alpha)
        sample = _sample(task, rows.examples(task), most, MOST_NUMBERS // width, recipe.seed)
        with memory_advice():
            found = {"features": task.features(model, sample).cpu()}
        found["targets"] = torch.from_numpy(task.targets(sample))
        save_file(found | {"examples": torch.tensor(len(sample))}, folder / "features.safetensors")

    # All of it is the subject, since runs that go on side by side must not displace each other.
    whose = rows.store.name, hashlib.sha256(rows.indices.tobytes()).digest(), most, recipe.seed
    by_what = model.spec, model.fingerprint, request.fit_on, recipe.lora.lora_alpha
    return cached(
        (*whose, *by_what, task.labels, task.loss),
        None,
        find,
        lambda folder: load_file(folder / "features.safetensors"),
        unused_days=UNUSED_DAYS,
    )


def _most_examples(recipe: Recipe, rounds_done: int) -> int:
    """A pooled client has one round's budget, but stands also for those who sit a round out."""
    least = 1 / recipe.rules.fraction_train if recipe.config.partitioning.pooled else 1
    return math.ceil(recipe.schedule.max_local_examples * max(least, rounds_done))


def _sample(
    task: FittableTask, examples: Sequence[Example], most: int, most_features: int, seed: int
) -> list[Example]:
    sample, features = [], 0
    for index in stream(seed, "head").permutation(len(examples))[: most or None]:
        sample.append(examples[index])
        features += max(task.count(sample[-1]), len(sample[-1].ids))
        if features >= most_features:
            break
    return sample
