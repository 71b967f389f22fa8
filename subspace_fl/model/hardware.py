"""Choosing the device and the precision by what the machine has."""

import ctypes
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

from subspace_fl.common.errors import UserError

# Below this size a CPU run is short anyway, and float32 gives exactly stock PEFT's scores.
CPU_BFLOAT16_FROM_PARAMETERS = 50_000_000


def choose_device(name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    device = torch.device(name)
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise UserError(f"device is {name!r}, but PyTorch sees {torch.cuda.device_count()} GPUs.")
    return device


def has_bfloat16(device: torch.device) -> bool:
    """Whether the hardware itself multiplies bfloat16. Emulation is slower than float32."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8
    return bool(torch.cpu._is_avx512_bf16_supported())


def choose_dtype(name: str, device: torch.device, parameters: int) -> torch.dtype:
    if name != "auto":
        return {"float32": torch.float32, "bfloat16": torch.bfloat16}[name]
    gains = device.type == "cuda" or parameters >= CPU_BFLOAT16_FROM_PARAMETERS
    return torch.bfloat16 if gains and has_bfloat16(device) else torch.float32


def describe(device: torch.device) -> str:
    if device.type == "cuda":
        return f"{device} ({torch.cuda.get_device_name(device)})"
    return f"cpu ({torch.get_num_threads()} threads)"


def to_device(array: np.ndarray, device: torch.device) -> torch.Tensor:
    return torch.from_numpy(array).to(device, non_blocking=True)


def tune_cpu_memory() -> None:
    # oneDNN keeps a kernel for each shape it has met, which adds up to gigabytes over a run.
    for cache in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(cache, "128")
    # Have glibc keep freed tensors' pages: faulting them in again costs as much as using them.
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3  # from malloc.h
        libc = ctypes.CDLL(None)
        libc.mallopt(mmap_threshold, 32 * 2**20)
        libc.mallopt(trim_threshold, 2**30)


def avoid_cudnn_attention() -> None:
    """cuDNN builds a plan for each new shape, which takes longer than a whole training step."""
    torch.backends.cuda.enable_cudnn_sdp(False)


@contextmanager
def memory_advice() -> Iterator[None]:
    """Turn running out of memory into an error that says what to change."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        # PyTorch's CPU allocator raises a bare RuntimeError.
        exhausted = isinstance(error, MemoryError | torch.OutOfMemoryError)
        if not exhausted and "allocate memory" not in str(error):
            raise
        raise UserError(
            "Out of memory. Lower max-tokens-per-pass or set gradient-checkpointing=true, which "
            "do not change the result; then try quantize=true or a lower max-length."
        ) from error
