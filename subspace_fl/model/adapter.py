"""An adapter is a dict of tensors under PEFT's names. This finds the LoRA factors in one."""

import hashlib
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence

import torch
from safetensors.torch import save
from torch import Tensor

from subspace_fl.lowrank import Factors

Adapter = dict[str, Tensor]

# Numbers in a stack of layers, over all clients: bounds the server's memory at any model size.
STACK_ELEMENTS = 2**21


def role(name: str) -> str:
    """ "a" or "b" for a LoRA factor, "frozen" for a base weight, and "head" for the rest."""
    for part, found in ((".lora_A.", "a"), (".lora_B.", "b"), (".base_layer.", "frozen")):
        if part in name:
            return found
    return "head"


def is_trained(name: str, trained_factors: str) -> bool:
    """Whether a client trains and uploads this tensor; `trained_factors` is "a", "b" or "ab"."""
    return role(name) in ("head", *trained_factors)


def layer_names(adapter: Mapping[str, Tensor]) -> list[str]:
    """A LoRA layer goes by the name of its A."""
    return [name for name in adapter if role(name) == "a"]


def b_name(layer: str) -> str:
    return layer.replace(".lora_A.", ".lora_B.")


def rank_of(adapter: Mapping[str, Tensor]) -> int:
    return adapter[layer_names(adapter)[0]].shape[0]


def layer_groups(adapter: Mapping[str, Tensor], copies: int = 1) -> Iterator[list[str]]:
    """Layers of one shape, few enough that `copies` stacks of them stay small."""
    by_shape = defaultdict(list)
    for layer in layer_names(adapter):
        by_shape[adapter[b_name(layer)].shape, adapter[layer].shape].append(layer)
    for (b_shape, a_shape), layers in by_shape.items():
        step = max(1, STACK_ELEMENTS // (copies * (b_shape.numel() + a_shape.numel())))
        for start in range(0, len(layers), step):
            yield layers[start : start + step]


def stack(adapter: Mapping[str, Tensor], layers: Sequence[str]) -> Factors:
    return Factors(
        torch.stack([adapter[b_name(layer)] for layer in layers]),
        torch.stack([adapter[layer] for layer in layers]),
    )


def unstack(pair: Factors, layers: Sequence[str]) -> Adapter:
    adapter = {}
    for layer, b, a in zip(layers, *pair, strict=True):
        adapter[layer], adapter[b_name(layer)] = a.contiguous(), b.contiguous()
    return adapter


def with_rank(adapter: Adapter, rank: int, scaled: str) -> Adapter:
    """Cut or zero-pad the factors to `rank`, keeping each remaining direction's part of ΔW.

    ΔW = lora_alpha / rank · B·A, so the factor named by `scaled` makes up for the new rank.
    """
    old_rank = rank_of(adapter)
    if rank == old_rank:
        return adapter
    resized = dict(adapter)
    for name, tensor in adapter.items():
        if padding := {"a": (0, 0, 0, rank - old_rank), "b": (0, rank - old_rank)}.get(role(name)):
            gain = rank / old_rank if role(name) == scaled else 1.0
            resized[name] = gain * torch.nn.functional.pad(tensor, padding)
    return resized


def digest(adapter: Adapter, without: Collection[str] = ()) -> str:
    kept = {name: tensor.contiguous() for name, tensor in adapter.items() if name not in without}
    return hashlib.sha256(save(kept)).hexdigest()


def parts(adapter: Adapter) -> tuple[Adapter, Adapter]:
    """The factors, and the rest. Their sizes have nothing to do with each other."""
    factors = {name: tensor for name, tensor in adapter.items() if role(name) in ("a", "b")}
    return factors, {name: tensor for name, tensor in adapter.items() if name not in factors}
