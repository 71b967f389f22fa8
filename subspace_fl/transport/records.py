"""Adapters as Flower records."""

import io
from functools import lru_cache

import numpy as np
import torch
from flwr.app import Array, ArrayRecord

from subspace_fl.model.adapter import Adapter


def to_record(adapter: Adapter) -> ArrayRecord:
    return ArrayRecord({name: Array(tensor.numpy()) for name, tensor in adapter.items()})


def from_record(record: ArrayRecord) -> Adapter:
    """Float32 tensors that share the record's memory where they can. Never write to them."""
    return {name: _view(array) for name, array in record.items()}


def _view(array: Array) -> torch.Tensor:
    header = _float32_header(tuple(array.shape))
    if not array.data.startswith(header):
        return torch.from_numpy(array.numpy()).float()
    # Parsing and copying thousands of arrays would double the server's time and memory.
    values = np.frombuffer(array.data, np.float32, offset=len(header)).reshape(array.shape)
    return torch.from_dlpack(values)


@lru_cache(maxsize=256)
def _float32_header(shape: tuple[int, ...]) -> bytes:
    """How Flower's serialised form, a .npy file, begins for a C-ordered float32 array."""
    file = io.BytesIO()
    np.lib.format.write_array_header_1_0(
        file, {"descr": "<f4", "fortran_order": False, "shape": shape}
    )
    return file.getvalue()
