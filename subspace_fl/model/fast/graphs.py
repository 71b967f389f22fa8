"""CUDA graphs: for a small pass, launching the kernels takes longer than running them.

A pass is padded to one of a few shapes. Each shape's forward and backward work is recorded once.
"""

import warnings
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

# Padded tokens × width² up to which launching is the larger cost.
MOST_WORK = 2**32
MOST_TOKENS = 8192
Run = Callable[[dict[str, Tensor]], Tensor]


def bucket(size: int) -> int:
    """The next of 8, 12, 16, 24, 32, 48, ..."""
    step = max(4, 2 ** (size.bit_length() - 2))
    return max(8, size + -size % step)


def can_record(config: Any) -> bool:
    """A rotary embedding that adapts to the length must read it from the GPU. No graph can."""
    rotary = getattr(config, "rope_parameters", None) or {}
    by_layer_type = [entry for entry in rotary.values() if isinstance(entry, dict)]
    kinds = [entry.get("rope_type", "") for entry in (rotary, *by_layer_type)]
    return not any("dynamic" in kind or kind == "longrope" for kind in kinds)


class Graphs:
    """Each call's backward pass must come before the next call: they share their memory."""

    def __init__(self, model: Any, longest: int) -> None:
        self._model, self._longest = model, longest
        self._most_tokens = min(MOST_TOKENS, MOST_WORK // model.config.hidden_size**2)
        self._trainable = [tensor for tensor in model.parameters() if tensor.requires_grad]
        self._lora_layer = next(part for part in model.modules() if hasattr(part, "lora_A"))
        self._pool = torch.cuda.graph_pool_handle()
        self._stream = torch.cuda.Stream(model.device)
        self._recordings: dict[Hashable, _Recording] = {}
        # PyTorch mends this itself when a thread's first backward step is a product.
        warnings.filterwarnings("ignore", "Attempting to run cuBLAS, but there was no current CUDA")

    def shape_for(self, sequences: int, length: int) -> tuple[int, int] | None:
        """What to pad a batch to, or None if it is better run as it comes."""
        shape = bucket(sequences), min(bucket(length), self._longest)
        return shape if torch.is_grad_enabled() and np.prod(shape) <= self._most_tokens else None

    def __call__(self, run: Run, inputs: Mapping[str, np.ndarray]) -> Tensor:
        layer, batch = self._lora_layer, torch.from_numpy(np.stack(list(inputs.values())))
        a, b = layer.lora_A["default"].weight, layer.lora_B["default"].weight
        baked_in = (a.data_ptr(), a.requires_grad, b.requires_grad, layer.scaling["default"])
        key = (batch.shape, layer.training, *baked_in)
        with torch.cuda.device(self._model.device):
            if key not in self._recordings:
                self._recordings[key] = _Recording(
                    lambda static: run(dict(zip(inputs, static, strict=True))),
                    batch.to(self._model.device),
                    [tensor for tensor in self._trainable if tensor.requires_grad],
                    self._pool,
                    self._stream,
                )
            return self._recordings[key].replay(batch)


class _Recording:
    def __init__(
        self,
        run: Callable[[Tensor], Tensor],
        batch: Tensor,
        trained: Sequence[Tensor],
        pool: Any,
        stream: torch.cuda.Stream,
    ) -> None:
        self._batch = batch
        self._forward, self._backward = torch.cuda.CUDAGraph(), torch.cuda.CUDAGraph()
        torch.cuda.synchronize()
        # A resumed run records at other moments, so recording must use up no random numbers.
        with torch.random.fork_rng([batch.device]), torch.cuda.stream(stream):
            # Libraries set themselves up on first use, which cannot be recorded.
            output = run(batch)
            self._of_output = torch.zeros_like(output)
            torch.autograd.grad(output, trained, self._of_output)
            del output
            # Not `torch.cuda.graph`, which empties the allocator's cache each time.
            self._forward.capture_begin(pool, "thread_local")
            try:
                output = run(batch)
            finally:
                self._forward.capture_end()
            self._backward.capture_begin(pool, "thread_local")
            try:
                found = torch.autograd.grad(output, trained, self._of_output)
                sums: Any = [tensor.grad for tensor in trained]
                torch._foreach_add_(sums, [part.contiguous() for part in found])
            finally:
                self._backward.capture_end()
        torch.cuda.synchronize()
        self._output = output.detach()

    def replay(self, batch: Tensor) -> Tensor:
        self._batch.copy_(batch, non_blocking=True)
        self._forward.replay()
        output = self._output.clone().requires_grad_()
        output.register_hook(self._replay_backward)
        return output

    def _replay_backward(self, gradient: Tensor) -> None:
        self._of_output.copy_(gradient)
        self._backward.replay()
