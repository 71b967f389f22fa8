"""A gradient for each unit of privacy, a row or a person, from one backward pass over many.

A linear layer's gradient is a sum over tokens, Σ_t g_t·x_tᵀ. A unit's is that sum over its own.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import groupby
from typing import Any

import torch
from torch import Tensor, nn

from subspace_fl.model.adapter import Adapter
from subspace_fl.model.forward import Example, Scorer
from subspace_fl.model.lora import LoraModel
from subspace_fl.model.stacks import gradient_of

Unit = Sequence[Example]
Losses = Callable[[Scorer, Sequence[Example]], Tensor]  # one for each example
NUMBERS_PER_PASS = {"cpu": 2**25, "cuda": 2**29}  # in all of its units' gradients


def unit_passes(model: LoraModel, units: Sequence[Unit], numbers: int = 1) -> Iterator[list[Unit]]:
    """Groups of whole units that may share a pass, if each needs room for so many numbers."""
    most = max(1, NUMBERS_PER_PASS[model.device.type] // numbers) if model.keeps_rows_apart else 1
    sizes = [sum(map(model.forward.tokens, unit)) for unit in units]
    group: list[Unit] = []
    used = 0
    for index in sorted(range(len(units)), key=lambda index: -sizes[index]):
        if group and (len(group) == most or used + sizes[index] > model.forward.max_tokens):
            yield group
            group, used = [], 0
        group.append(units[index])
        used += sizes[index]
    if group:
        yield group


def unit_gradients(
    model: LoraModel, units: Sequence[Unit], losses: Losses
) -> tuple[Adapter, Tensor]:
    """For one of `unit_passes`: each trained tensor's gradients (units, ...), and the losses."""
    trained = {name: p for name, p in model.parameters.items() if p.requires_grad}
    if len(units) == 1:
        return _by_autograd(model, trained, units[0], losses)
    tap = _Tap(model, units, trained)
    with tap.installed():
        each = losses(model.forward.without_graphs(), [piece for unit in units for piece in unit])
        each.sum().backward()
    return {name: tap.found[name] for name in trained}, _sum_by_unit(each.detach(), units)


def _sum_by_unit(values: Tensor, units: Sequence[Unit]) -> Tensor:
    """From one value for each example."""
    parts = values.split([len(unit) for unit in units])
    return nn.utils.rnn.pad_sequence(list(parts), batch_first=True).sum(1)


def weighted_sum(gradients: Tensor, weights: Tensor) -> Tensor:
    """Over the units, without copying gradients that lie transposed in memory."""
    if gradients.is_contiguous():
        return torch.tensordot(weights, gradients, 1)
    return torch.tensordot(weights, gradients.mT, 1).T


def _by_autograd(
    model: LoraModel, trained: dict[str, nn.Parameter], unit: Unit, losses: Losses
) -> tuple[Adapter, Tensor]:
    """One unit, of any length and through any model."""
    for parameter in trained.values():
        gradient_of(parameter).zero_()
    total = torch.zeros(1, device=model.device)
    for group in model.forward.passes(unit):
        loss = losses(model.forward, [unit[index] for index in group]).sum()
        loss.backward()
        total += loss.detach()
        del loss  # its autograd nodes would tie the next CUDA graph to this stream
    return {name: gradient_of(p)[None].clone() for name, p in trained.items()}, total


class _Tap:
    """Takes each layer's inputs and output gradients as the backward pass goes by."""

    def __init__(
        self, model: LoraModel, units: Sequence[Unit], trained: dict[str, nn.Parameter]
    ) -> None:
        self.found: Adapter = {}
        self._model = model
        self._names = {id(parameter): name for name, parameter in trained.items()}
        self._tokens = [sum(map(model.forward.tokens, unit)) for unit in units]
        self._sequences = [sum(len(piece.ids) for piece in unit) for unit in units]

    @contextmanager
    def installed(self) -> Iterator[None]:
        with ExitStack() as undo:
            for layer in self._model.lora_layers:
                layer.tap = self._take
                undo.callback(setattr, layer, "tap", None)
            for linear in self._model.adapter_linears:  # a head's and a pooler's are not fused
                if id(linear.weight) in self._names:
                    undo.enter_context(linear.register_forward_hook(self._watch))
            yield

    def _watch(self, linear: Any, inputs: tuple[Tensor], output: Tensor) -> None:
        x = inputs[0].detach()
        output.register_hook(
            lambda g: self._take(linear.weight, g.flatten(0, -2), x.flatten(0, -2), len(x))
        )

    def _take(self, weight: Tensor, of_output: Tensor, inputs: Tensor, batch: int) -> None:
        """Both are (tokens, width). `batch` is 1 where the layer ran on the packed row."""
        sizes = self._tokens if batch == 1 else [n * len(inputs) // batch for n in self._sequences]
        # Thin products run several times faster with the rank as their first dimension.
        flipped = of_output.shape[1] > inputs.shape[1]
        thin, wide = (inputs, of_output) if flipped else (of_output, inputs)
        parts, start = [], 0
        for size, equal in groupby(sizes):  # units of one length are one batched product
            shape = (len(list(equal)), size)
            tokens = slice(start, start := start + shape[0] * size)
            parts.append(thin[tokens].unflatten(0, shape).mT @ wide[tokens].unflatten(0, shape))
        whole = (torch.cat(parts) if len(parts) > 1 else parts[0]).float()
        self.found[self._names[id(weight)]] = whole.mT if flipped else whole
