"""Running a model's layers on real tokens only.

The model embeds a padded batch, so positions are its own business, and its head gets a padded batch
back. In between, hooks give the layers one long row without padding, in which a context that
several choices share stands once. Only attention must know where sequences begin and end.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from subspace_fl.model import pooling
from subspace_fl.model.fast.attention import Blocks
from subspace_fl.model.hardware import to_device

# Each family is tested against its plain path. These read only the first token of the last layer:
BERT_FAMILIES = ("bert", "roberta", "xlm-roberta", "electra")
FAMILIES = (
    *BERT_FAMILIES,
    *("distilbert", "modernbert", "gpt2", "llama", "mistral"),
    *("qwen2", "qwen3", "gemma", "gemma3_text"),
)
# Kernels are compiled and cached by shape, so few different lengths should occur.
LENGTH_MULTIPLE = 16


class Packing:
    """Where each token of a padded batch stands in the packed row, and back.

    `rows` gives, for each example, how many sequences it has and how many first tokens they share.
    """

    def __init__(
        self, lengths: np.ndarray, rows: Sequence[tuple[int, int]], device: torch.device
    ) -> None:
        counts, shared_by_row = np.array(rows).T
        shared = np.repeat(shared_by_row, counts)
        sequence = np.arange(len(lengths))
        # A sequence that shares its start follows the first sequence of its example.
        leader = np.where(shared > 0, np.repeat(counts.cumsum() - counts, counts), sequence)
        column = np.arange(lengths.max())
        in_context = column < shared[:, None]
        borrowed = in_context & (leader != sequence)[:, None]
        own = (column < lengths[:, None]) & ~borrowed

        slots = np.where(own, own.cumsum().reshape(own.shape) - 1, 0)
        slots = np.where(borrowed, slots[leader], slots)
        owner, position = np.nonzero(own)
        filler = (0, -len(owner) % LENGTH_MULTIPLE)
        self.lengths = to_device(lengths, device)
        self.slots = to_device(slots, device)
        self.sources = to_device(np.pad(np.flatnonzero(own), filler), device)
        self.positions = to_device(np.pad(position, filler), device)
        branch = np.where(in_context[own], -1, owner) if shared.any() else None
        self.blocks = Blocks(leader[owner], position, branch, len(self.sources), device)
        self._rotations: dict[int, tuple[Tensor, ...]] = {}

    def pack(self, padded: Tensor) -> Tensor:
        """(sequences, length, width) -> (1, tokens, width)."""
        return padded.flatten(0, 1).index_select(0, self.sources)[None]

    def unpack(self, packed: Tensor) -> Tensor:
        return packed[0].index_select(0, self.slots.flatten()).unflatten(0, self.slots.shape)

    def rotations(self, tables: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        """Rotary tables by packed token. Layers share them, so each is picked from once."""
        key = id(tables[0])
        if key not in self._rotations:
            self._rotations[key] = tuple(table[:1, self.positions] for table in tables)
        return self._rotations[key]


def supports(model: Any) -> bool:
    config = model.config
    unusual = ("attn_logit_softcapping", "final_logit_softcapping", "use_bidirectional_attention")
    bert_as_decoder = config.model_type in BERT_FAMILIES and config.is_decoder
    return (
        config.model_type in FAMILIES
        and not bert_as_decoder
        and getattr(config, "is_causal", None) is None  # it overrides each layer's own direction
        and not any(getattr(config, name, None) for name in unusual)
    )


def install(model: Any, *, mean_pooling: bool) -> None:
    """After this, calling the model with `packing=` takes the packed path. Other calls do not."""
    AttentionInterface.register("packed", _attention)
    AttentionMaskInterface.register("packed", sdpa_mask)
    model.config._attn_implementation = "packed"
    layers = next(part for part in model.base_model.modules() if isinstance(part, nn.ModuleList))
    model.base_model.register_forward_pre_hook(_skip_mask, with_kwargs=True)
    layers[0].register_forward_pre_hook(_pack_input, with_kwargs=True)
    for layer in layers:
        layer.register_forward_pre_hook(_pack_rotations, with_kwargs=True)
    reads_every_token = type(model).__name__.endswith("ForTokenClassification")
    if mean_pooling:
        layers[-1].forward = partial(_pool, layers[-1], layers[-1].forward)
    elif model.config.model_type in BERT_FAMILIES and not reads_every_token:
        _FirstTokensOnly(layers[-1])
    else:
        layers[-1].register_forward_hook(_unpack_output, with_kwargs=True)


def _attention(
    module: Any, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, **options: Any
) -> tuple[Tensor, None]:
    if (packing := options.get("packing")) is None:
        return sdpa_attention_forward(module, q, k, v, mask, **options)
    output = packing.blocks.attend(
        *(part[0].transpose(0, 1) for part in (q, k, v)),
        causal=module.is_causal,
        window=options.get("sliding_window"),
        scale=options.get("scaling") or q.shape[-1] ** -0.5,
        dropout=options.get("dropout", 0.0),
    )
    return output[None], None


def _skip_mask(_: nn.Module, args: Any, kwargs: Any) -> Any:
    """Packed attention has its own masks. Building the padded one would also wait for the GPU."""
    if kwargs.get("packing"):
        return args, kwargs | {"attention_mask": kwargs["attention_mask"][:, None, None]}
    return None


def _pack_input(_: nn.Module, args: Any, kwargs: Any) -> Any:
    if packing := kwargs.get("packing"):
        return (packing.pack(args[0]), *args[1:]), kwargs
    return None


def _pack_rotations(_: nn.Module, args: Any, kwargs: Any) -> Any:
    if (packing := kwargs.get("packing")) and (tables := kwargs.get("position_embeddings")):
        return args, kwargs | {"position_embeddings": packing.rotations(tables)}
    return None


def _unpack_output(_: nn.Module, args: Any, kwargs: Any, output: Tensor) -> Tensor:
    return packing.unpack(output) if (packing := kwargs.get("packing")) else output


def _pool(layer: Any, stock: Any, hidden: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    if (packing := kwargs.get("packing")) is None:
        return stock(hidden, *args, **kwargs)
    return pooling.first_tokens(layer, packing.unpack(hidden), packing.lengths)


class _FirstTokensOnly:
    """After its attention, the last layer goes on with each sequence's first token alone."""

    def __init__(self, layer: Any) -> None:
        self._packing: Packing | None = None
        layer.register_forward_pre_hook(self._remember, with_kwargs=True)
        layer.attention.output.register_forward_pre_hook(self._select)

    def _remember(self, _: nn.Module, args: Any, kwargs: Any) -> None:
        self._packing = kwargs.get("packing")

    def _select(self, _: nn.Module, args: Any) -> Any:
        if self._packing is None:
            return None
        firsts = self._packing.slots[:, 0]
        return tuple(part[0].index_select(0, firsts)[:, None] for part in args)
