"""Attention over a packed row: segments of similar length are padded into blocks."""

from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from subspace_fl.model.fast.dropout import mask_like
from subspace_fl.model.hardware import to_device

# A segment starts a new block when it is this much shorter than the block, and the block is
# worth a call of its own.
SHORTER = 0.75
BLOCK_TOKENS = {"cpu": 256, "cuda": 4096}
QUERIES_AT_ONCE = 256
# Kernels are compiled and cached by shape, so few different lengths should occur.
LENGTH_MULTIPLE = 8


class _Move(torch.autograd.Function):
    """Picks rows, each at most once, so that the gradient is picked too and not accumulated."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, index: Tensor, inverse: Tensor, unused: Tensor) -> Tensor:
        ctx.save_for_backward(inverse, unused)
        return x.index_select(0, index)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        inverse, unused = ctx.saved_tensors
        return gradient.index_select(0, inverse).index_fill_(0, unused, 0), None, None, None


@dataclass
class _Block:
    real: Tensor  # (segments, length)
    position: Tensor
    branch: Tensor | None
    _biases: dict[tuple[bool, int | None], Tensor] = field(default_factory=dict)

    def bias(self, causal: bool, window: int | None, dtype: torch.dtype) -> Tensor:
        """0 where a query may see a key, else −∞: (segments, 1, length or 1, length)."""
        if (causal, window) not in self._biases:
            visible = self.real[:, None, :]
            if causal or window:
                behind = self.position[:, :, None] - self.position[:, None, :]
                visible = visible & (behind >= 0) if causal else visible
                visible = visible & (behind.abs() < window) if window else visible
            if self.branch is not None:
                of_key = self.branch[:, None, :]
                visible = visible & ((of_key < 0) | (of_key == self.branch[:, :, None]))
            # Padding has position 0 and so sees the first token: no row is left empty.
            self._biases[causal, window] = torch.where(visible, 0.0, -torch.inf)[:, None].to(dtype)
        return self._biases[causal, window]


class Blocks:
    """Tokens attend within their `segment`, and there to their own `branch` and to branch −1."""

    def __init__(
        self,
        segment: np.ndarray,
        position: np.ndarray,
        branch: np.ndarray | None,
        row_length: int,
        device: torch.device,
    ) -> None:
        tensor = partial(to_device, device=device)
        _, starts, sizes = np.unique(segment, return_index=True, return_counts=True)
        self._blocks, tokens = [], []
        for members in _similar_lengths(sizes, BLOCK_TOKENS[device.type]):
            column = np.arange(sizes[members[0]] + -sizes[members[0]] % LENGTH_MULTIPLE)
            real = column < sizes[members, None]
            index = np.where(real, starts[members, None] + column, 0)
            branches = None if branch is None else tensor(branch[index])
            self._blocks.append(_Block(tensor(real), tensor(position[index]), branches))
            tokens.append(np.where(real, index, -1).ravel())
        token = np.concatenate(tokens)
        slot = np.zeros(row_length, np.int64)
        slot[token[token >= 0]] = np.flatnonzero(token >= 0)
        to_blocks, to_row = tensor(token.clip(0)), tensor(slot)
        self._into = to_blocks, to_row, tensor(np.arange(len(segment), row_length))
        self._out_of = to_row, to_blocks, tensor(np.flatnonzero(token < 0))

    def attend(
        self,
        q: Tensor,  # (tokens, heads, width)
        k: Tensor,
        v: Tensor,
        *,
        causal: bool,
        window: int | None,
        scale: float,
        dropout: float,
    ) -> Tensor:
        sizes = [block.real.numel() for block in self._blocks]
        split = (_Move.apply(part, *self._into).split(sizes) for part in (q, k, v))
        outputs = []
        for block, *parts in zip(self._blocks, *split, strict=True):
            q, k, v = (part.unflatten(0, block.real.shape).transpose(1, 2) for part in parts)
            if q.device.type == "cpu":
                mask = block.bias(causal, window, q.dtype)
                output = _attend_on_cpu(q, k, v, mask, causal, scale, dropout)
            else:
                triangular = causal and window is None and block.branch is None
                bias = None if triangular else block.bias(causal, window, q.dtype)
                output = _attend_fused(q, k, v, bias, scale, dropout)
            outputs.append(output.transpose(1, 2).flatten(0, 1))
        return _Move.apply(torch.cat(outputs) if len(outputs) > 1 else outputs[0], *self._out_of)


def _attend_fused(
    q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, scale: float, dropout: float
) -> Tensor:
    """Causal without a `bias`. Of CUDA's kernels that need linear memory, only flash attention
    shares key heads, and it takes neither a mask nor float32."""
    if (sharing := q.shape[1] // k.shape[1]) > 1 and (bias is not None or q.dtype == torch.float32):
        k, v = k.repeat_interleave(sharing, 1), v.repeat_interleave(sharing, 1)
    return torch.nn.functional.scaled_dot_product_attention(
        q, k, v, bias, dropout, bias is None, scale=scale, enable_gqa=k.shape[1] != q.shape[1]
    )


def _attend_on_cpu(
    q: Tensor, k: Tensor, v: Tensor, bias: Tensor, causal: bool, scale: float, dropout: float
) -> Tensor:
    """Plain products, which on a CPU beat PyTorch's fused kernel, its backward pass above all."""
    length = q.shape[2]
    if length <= QUERIES_AT_ONCE:
        return _products(q, k, v, bias, scale, dropout)
    bias = bias.expand(-1, -1, length, -1)
    outputs = []
    for start in range(0, length, QUERIES_AT_ONCE):
        queries = slice(start, start + QUERIES_AT_ONCE)
        keys = slice(queries.stop if causal else None)
        parts = q[:, :, queries], k[:, :, keys], v[:, :, keys], bias[:, :, queries, keys]
        # Computing the weights again in the backward pass keeps memory linear in the length.
        outputs.append(checkpoint(_products, *parts, scale, dropout, use_reentrant=False))
    return torch.cat(outputs, 2)


def _products(
    q: Tensor, k: Tensor, v: Tensor, bias: Tensor, scale: float, dropout: float
) -> Tensor:
    segments, heads, queries, width = q.shape
    by_key_head = (q * scale).reshape(segments, k.shape[1], -1, width)  # heads that share keys
    scores = (by_key_head @ k.contiguous().mT).view(segments, heads, queries, -1)
    weights = (scores + bias).softmax(-1)
    if dropout:
        weights = weights * mask_like(weights, dropout)
    output = weights.view(*by_key_head.shape[:3], -1) @ v.contiguous()
    return output.view(segments, heads, queries, -1)


def _similar_lengths(sizes: np.ndarray, least_tokens: int) -> list[list[int]]:
    groups: list[list[int]] = []
    for index in np.argsort(-sizes, kind="stable"):
        longest = sizes[groups[-1][0]] if groups else 0
        if not groups or (
            sizes[index] < SHORTER * longest and len(groups[-1]) * longest >= least_tokens
        ):
            groups.append([])
        groups[-1].append(index)
    return groups
