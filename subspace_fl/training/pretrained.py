"""The Transformers model under an adapter: loading it, and which parts get LoRA or train."""

import importlib.util
import re
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from transformers import BitsAndBytesConfig
from transformers.pytorch_utils import Conv1D

from subspace_fl.errors import UserError, suggest
from subspace_fl.training import hardware
from subspace_fl.training.checkpoint import Checkpoint


@dataclass(frozen=True)
class ModelSpec:
    """All that decides which model is in memory. The rank and scale come with each adapter."""

    model: str
    task: str
    num_labels: int = 0
    target_modules: tuple[str, ...] = ()
    lora_dropout: float = 0.0
    device: str = "auto"
    precision: str = "auto"
    quantize: bool = False
    gradient_checkpointing: bool = False
    fast_path: bool = True
    model_dropout: bool = True


def head_modules(model: Any) -> list[str]:
    """What the task adds around the backbone. A vocabulary projection stays frozen."""
    if model.can_generate():
        return []
    return [
        name
        for name, child in model.named_children()
        if child is not model.base_model and any(True for _ in child.parameters())
    ]


def lora_targets(model: Any, endings: tuple[str, ...]) -> list[str]:
    """The backbone's linear layers: all, or those whose names end in one of `endings`."""
    layers = [
        name
        for name, module in model.base_model.named_modules(prefix=model.base_model_prefix)
        if isinstance(module, nn.Linear | Conv1D)
    ]
    chosen = set()
    for ending in endings:
        if not (matches := [name for name in layers if f".{name}".endswith(f".{ending}")]):
            short_names = sorted({name.rsplit(".", 1)[-1] for name in layers})
            raise UserError(f"target-modules: no layer {ending!r}. {suggest(ending, short_names)}")
        chosen.update(matches)
    return [name for name in layers if name in chosen or not endings]


def adapter_sizes(checkpoint: Checkpoint, spec: ModelSpec, rank: int) -> dict[str, int]:
    """How many numbers "a", "b" and the "head" hold, without loading weights. Checks the rank."""
    skeleton = checkpoint.skeleton(spec.task, **head_settings(checkpoint, spec))
    layers = map(skeleton.get_submodule, lora_targets(skeleton, spec.target_modules))
    shapes = [layer.weight.shape[:: -1 if isinstance(layer, Conv1D) else 1] for layer in layers]
    if rank > (width := min(map(min, shapes))):
        raise UserError(f"rank is {rank}, but the narrowest LoRA layer is {width} wide.")
    heads = map(skeleton.get_submodule, head_modules(skeleton))
    return {
        "b": rank * sum(d_out for d_out, _ in shapes),
        "a": rank * sum(d_in for _, d_in in shapes),
        "head": sum(tensor.numel() for head in heads for tensor in head.parameters()),
    }


def head_settings(checkpoint: Checkpoint, spec: ModelSpec) -> dict[str, Any]:
    """What the task changes in the checkpoint's config."""
    if spec.task != "classification":
        return {}
    settings = {"num_labels": spec.num_labels, "problem_type": "single_label_classification"}
    if checkpoint.causal:  # these heads find a row's last token by the pad token
        settings["pad_token_id"] = checkpoint.tokenizer.pad_token_id
    return settings


def load_base(
    checkpoint: Checkpoint, spec: ModelSpec, device: torch.device
) -> tuple[Any, set[str]]:
    """The Transformers model, and the names of the weights that the checkpoint did not supply."""
    settings = head_settings(checkpoint, spec)
    skeleton = checkpoint.skeleton(spec.task, **settings)
    dtype = hardware.choose_dtype(spec.precision, device, skeleton.num_parameters())
    if not spec.model_dropout:
        for key, value in checkpoint.config.to_dict().items():
            if re.search("dropout|pdrop", key) and isinstance(value, float):
                settings[key] = 0.0
    if spec.quantize:
        if importlib.util.find_spec("bitsandbytes") is None:
            raise UserError('quantize=true needs bitsandbytes: pip install ".[qlora]"')
        settings["quantization_config"] = BitsAndBytesConfig(
            load_in_4bit=True,
            bnb_4bit_quant_type="nf4",
            bnb_4bit_compute_dtype=dtype,
            llm_int8_skip_modules=[*head_modules(skeleton), "pooler", ".*pooler", "lm_head"],
        )
    try:
        base, report = type(skeleton).from_pretrained(
            checkpoint.name,
            dtype=dtype,
            device_map={"": device},
            ignore_mismatched_sizes=True,  # a head for other labels is replaced
            output_loading_info=True,
            use_kernels=False,  # on a GPU it would fetch code from the Hub, and fail offline
            **settings,
        )
    except OSError as error:
        raise UserError(f"The weights of {checkpoint.name} cannot be loaded: {error}") from error
    for module in base.modules():
        if hasattr(module, "support_avx512bf16_for_cpu"):
            # In evaluation bitsandbytes would repack the weight, for good, for inference only.
            module.support_avx512bf16_for_cpu = False
    return base, {*report["missing_keys"], *(name for name, *_ in report["mismatched_keys"])}
