"""A LoRA layer as one autograd node, with the frozen weight laid out for the processor."""

from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

import torch
from peft.tuners import lora
from torch import Tensor, nn

from subspace_fl.model.fast.dropout import mask_like

# Packing keeps two more copies of a weight, which only small models can spare.
PACK_UP_TO_BYTES = 2 * 2**30
PACK_FROM_TOKENS = 64  # a single prediction should not wait for it
TYPICAL_TOKENS = 1024
# Given a factor, the two sides of its gradient token by token, and the input's batch size.
Tap = Callable[[Tensor, Tensor, Tensor, int], None]


class FrozenWeight:
    """Products with a weight W (d_out, d_in) that never changes.

    With AVX-512, oneDNN with a pre-packed W is up to twice as fast as PyTorch's default product.
    With only AVX2, it is a little slower.
    """

    def __init__(self, weight: Tensor, *, pack: bool = False) -> None:
        self.weight = weight.detach()
        self._pack = pack
        vectors = torch.backends.cpu.get_cpu_capability()
        self._onednn = (
            weight.device.type == "cpu"
            and torch.backends.mkldnn.is_available()
            and vectors == "AVX512"
            and (weight.dtype == torch.float32 or torch.ops.mkldnn._is_mkldnn_bf16_supported())
        )

    def apply(self, x: Tensor, bias: Tensor | None = None) -> Tensor:
        """x·Wᵀ + bias."""
        matrix = self._packed if self._packs(x) else self.weight
        return self._product(x, matrix, bias)

    def apply_transposed(self, gradient: Tensor) -> Tensor:
        """gradient·W."""
        matrix = self._packed_transposed if self._packs(gradient) else self.weight.T
        return self._product(gradient, matrix, None)

    def _packs(self, x: Tensor) -> bool:
        return self._onednn and self._pack and x.shape[:-1].numel() >= PACK_FROM_TOKENS

    @cached_property
    def _packed(self) -> Tensor:
        return torch.ops.mkldnn._reorder_linear_weight(self.weight.contiguous(), TYPICAL_TOKENS)

    @cached_property
    def _packed_transposed(self) -> Tensor:
        return torch.ops.mkldnn._reorder_linear_weight(self.weight.T.contiguous(), TYPICAL_TOKENS)

    def _product(self, x: Tensor, matrix: Tensor, bias: Tensor | None) -> Tensor:
        if self._onednn:
            return torch.ops.mkldnn._linear_pointwise(x, matrix, bias, "none", [], "")
        return nn.functional.linear(x, matrix, bias)


class _LoraProduct(torch.autograd.Function):
    """x·Wᵀ + bias + scale·(mask∘x)·Aᵀ·Bᵀ, in x's precision, with float32 factors.

    With a `tap`, the factors' gradients go to it before they are summed over tokens.
    """

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        a: Tensor,
        b: Tensor,
        frozen: FrozenWeight,
        bias: Tensor | None,
        scale: float,
        dropout: float,
        tap: Tap | None,
    ) -> Tensor:
        ctx.frozen, ctx.scale, ctx.tap, ctx.factors = frozen, scale, tap, (a, b)
        rows = x.reshape(-1, x.shape[-1])
        a, b = a.to(x.dtype), b.to(x.dtype)
        mask = mask_like(rows, dropout) if dropout else None
        # Thin products run several times faster with the rank as their first dimension.
        narrow = a @ (rows if mask is None else rows * mask).T  # (r, tokens)
        ctx.save_for_backward(rows, a, b, narrow, mask)
        y = frozen.apply(x, bias).contiguous()
        y.view(-1, y.shape[-1]).addmm_(narrow.T, b.T, alpha=scale)
        return y.detach()  # of a view, autograd would forbid the in-place changes that models make

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        rows, a, b, narrow, mask = ctx.saved_tensors
        of_y = gradient.reshape(-1, gradient.shape[-1]).contiguous()
        of_narrow = (b.T.contiguous() @ of_y.T).mul_(ctx.scale)
        of_x = of_a = of_b = None
        if ctx.needs_input_grad[2]:
            if ctx.tap:
                ctx.tap(ctx.factors[1], of_y, ctx.scale * narrow.T, len(gradient))
            else:
                of_b = (narrow @ of_y).T.float().mul_(ctx.scale)
        if ctx.needs_input_grad[1]:
            kept = rows if mask is None else rows * mask
            if ctx.tap:
                ctx.tap(ctx.factors[0], of_narrow.T, kept, len(gradient))
            else:
                of_a = (of_narrow @ kept).float()
        if ctx.needs_input_grad[0]:
            of_x = ctx.frozen.apply_transposed(of_y)
            if mask is None:
                of_x.addmm_(of_narrow.T, a)
            else:
                of_x.addcmul_(of_narrow.T @ a, mask)
            of_x = of_x.view(*gradient.shape[:-1], -1)
        return of_x, of_a, of_b, None, None, None, None, None


def _forward(layer: Any, frozen: FrozenWeight, x: Tensor) -> Tensor:
    return _LoraProduct.apply(
        x,
        layer.lora_A["default"].weight,
        layer.lora_B["default"].weight,
        frozen,
        layer.base_layer.bias,
        layer.scaling["default"],
        getattr(layer.lora_dropout["default"], "p", 0.0) if layer.training else 0.0,
        layer.tap,
    )


def fuse_lora_layers(model: Any) -> None:
    """Quantised layers keep PEFT's own forward. So does a pooler, which an adapter may replace."""
    layers: list[Any] = [
        module
        for name, module in model.named_modules()
        if type(module) is lora.Linear and ".pooler." not in name
    ]
    small = sum(layer.base_layer.weight.nbytes for layer in layers) <= PACK_UP_TO_BYTES
    pack = small and not model.is_activation_checkpointing  # which says that memory is short
    for layer in layers:
        weight = layer.base_layer.weight
        frozen = FrozenWeight(weight.T if layer.fan_in_fan_out else weight, pack=pack)
        layer.forward, layer.tap = partial(_forward, layer, frozen), None
