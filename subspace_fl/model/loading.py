"""The Transformers model under an adapter: loading it, and which parts get LoRA or train."""

import importlib.util
import re
from dataclasses import dataclass, field
from typing import Any

import torch
from safetensors import SafetensorError
from torch import nn
from transformers import BitsAndBytesConfig
from transformers.pytorch_utils import Conv1D

from subspace_fl.common.errors import UserError, suggest
from subspace_fl.config.keys import Lora, Machine
from subspace_fl.model import hardware
from subspace_fl.model.pretrained import Pretrained, open_pretrained


@dataclass(frozen=True)
class ModelSpec:
    """All that decides which model is in memory. The rank and scale come with each adapter."""

    model: str
    auto_class: str  # of Transformers, which gives it a head
    num_labels: int = 0
    machine: Machine = field(default_factory=Machine)
    target_modules: tuple[str, ...] = Lora.target_modules
    lora_dropout: float = Lora.lora_dropout
    model_dropout: bool = Lora.model_dropout
    every_layer: bool = False  # without target_modules, also those of no use, as older runs have it
    mean_pooling: bool = False


def has_head(auto_class: str) -> bool:
    return not auto_class.endswith("LM")


def head_modules(model: Any) -> list[str]:
    """What the task adds around the backbone. A vocabulary projection stays frozen."""
    if model.can_generate():
        return []
    return [
        name
        for name, child in model.named_children()
        if child is not model.base_model and any(True for _ in child.parameters())
    ]


def output_layer(model: Any) -> str:
    """The head's last linear layer, which gives the logits."""
    heads = head_modules(model)
    linear = (name for name, part in model.named_modules() if isinstance(part, nn.Linear))
    return [name for name in linear if name.split(".")[0] in heads][-1]


def output_tensors(model: Any) -> list[str]:
    if not head_modules(model):
        return []
    layer = output_layer(model)
    return [f"{layer}.{name}" for name, _ in model.get_submodule(layer).named_parameters()]


def lora_targets(model: Any, spec: ModelSpec) -> list[str]:
    """The backbone's linear layers that `target_modules` names, or else the usual ones."""
    endings = spec.target_modules
    backbone = set(model.base_model.modules()) - {model.get_output_embeddings()}
    layers = [
        name
        for name, module in model.named_modules()
        if module in backbone and isinstance(module, nn.Linear | Conv1D)
    ]
    if spec.mean_pooling:
        layers = [name for name in layers if ".pooler." not in name]
    if not endings and not spec.every_layer:
        layers = [name for name in layers if _is_usual_target(model, name)]
    if not layers:
        raise UserError(f"{model.config.model_type} models have no linear layer that takes LoRA.")
    chosen = set()
    for ending in endings:
        if not (matches := [name for name in layers if f".{name}".endswith(f".{ending}")]):
            short_names = sorted({name.rsplit(".", 1)[-1] for name in layers})
            raise UserError(f"target-modules: no layer {ending!r}. {suggest(ending, short_names)}")
        chosen.update(matches)
    return [name for name in layers if name in chosen or not endings]


def _is_usual_target(model: Any, name: str) -> bool:
    layer, family = model.get_submodule(name), model.config.model_type
    in_a_tower = hasattr(model.base_model, "language_model") and ".language_model." not in name
    is_gate = getattr(layer, "out_features", None) == 1
    # A family's own kind of layer, such as a router, computes more than x·Wᵀ.
    is_special = type(layer).__module__.startswith("transformers.models")
    is_special &= "__init__" in vars(type(layer))
    # Mamba's kernel reads this weight and never calls the layer.
    is_bypassed = name.endswith(".out_proj") and re.search("mamba|falcon_h1|nemotron_h", family)
    return not (in_a_tower or is_gate or is_special or is_bypassed)


def adapter_sizes(spec: ModelSpec, rank: int) -> dict[str, int]:
    """How many numbers "a", "b" and the "head" hold, without loading weights. Checks the rank."""
    skeleton = _skeleton(open_pretrained(spec.model), spec)
    names = lora_targets(skeleton, spec)
    layers = map(skeleton.get_submodule, names)
    shapes = [layer.weight.shape[:: -1 if isinstance(layer, Conv1D) else 1] for layer in layers]
    width, narrowest = min(zip(map(min, shapes), names, strict=True))
    if rank > width:
        raise UserError(
            f"rank is {rank}, but the narrowest LoRA layer is {width} wide: {narrowest}. Lower "
            "rank, or set target-modules."
        )
    heads = map(skeleton.get_submodule, head_modules(skeleton))
    return {
        "b": rank * sum(d_out for d_out, _ in shapes),
        "a": rank * sum(d_in for _, d_in in shapes),
        "head": sum(tensor.numel() for head in heads for tensor in head.parameters()),
    }


def load_base(base: Pretrained, spec: ModelSpec, device: torch.device) -> tuple[Any, set[str]]:
    """The Transformers model, and the names of the weights that the saved model did not supply.

    A classifier has the saved model's own classes, if there are any: see `replace_output`.
    """
    skeleton = _skeleton(base, spec)
    dtype = hardware.choose_dtype(spec.machine.precision, device, skeleton.num_parameters())
    config = _config(base, spec, len(base.classes(spec.auto_class)) or spec.num_labels)
    settings = {}
    if spec.machine.quantize:
        if importlib.util.find_spec("bitsandbytes") is None:
            raise UserError('quantize=true needs bitsandbytes: pip install ".[qlora]"')
        settings["quantization_config"] = BitsAndBytesConfig(
            load_in_4bit=True,
            bnb_4bit_quant_type="nf4",
            bnb_4bit_compute_dtype=dtype,
            llm_int8_skip_modules=[*head_modules(skeleton), "pooler", ".*pooler", "lm_head"],
        )
    try:
        model, report = type(skeleton).from_pretrained(
            base.name,
            config=config,
            dtype=dtype,
            device_map={"": device},
            ignore_mismatched_sizes=True,  # another task's head is replaced
            output_loading_info=True,
            use_kernels=False,  # on a GPU it would fetch code from the Hub, and fail offline
            **settings,
        )
    except (OSError, SafetensorError) as error:
        raise UserError(f"The weights of {base.name} cannot be loaded: {error}") from error
    for module in model.modules():
        if hasattr(module, "support_avx512bf16_for_cpu"):
            # In evaluation bitsandbytes would repack the weight, for good, for inference only.
            module.support_avx512bf16_for_cpu = False
    return model, {*report["missing_keys"], *(name for name, *_ in report["mismatched_keys"])}


def replace_output(model: Any, classes: int) -> dict[str, torch.Tensor]:
    """Give a classifier an output layer for adapters to fill. Returns the tensors that it had."""
    name = output_layer(model)
    old = model.get_submodule(name)
    new = nn.Linear(old.in_features, classes, old.bias is not None, old.weight.device)
    if new.bias is not None:
        nn.init.zeros_(new.bias)
    nn.init.normal_(new.weight, generator=torch.Generator(new.weight.device).manual_seed(0))
    model.set_submodule(name, new)
    model.num_labels = model.config.num_labels = classes
    return {f"{name}.{kind}": t.detach().float().cpu() for kind, t in old.named_parameters()}


def _skeleton(base: Pretrained, spec: ModelSpec) -> Any:
    """The model with shapes but no weights."""
    with torch.device("meta"):
        return base.model_class(spec.auto_class)(_config(base, spec, spec.num_labels))


def _config(base: Pretrained, spec: ModelSpec, num_labels: int) -> Any:
    config = base.config_for(spec.auto_class)
    text_config = config.get_text_config()
    if num_labels:
        config.num_labels, config.problem_type = num_labels, None  # tasks have the loss
        if base.causal:  # these heads find a row's last token by the pad token
            config.pad_token_id = text_config.pad_token_id = base.tokenizer.pad_token_id
    if not spec.model_dropout:
        for key, value in text_config.to_dict().items():
            if re.search("dropout|pdrop|layerdrop", key) and isinstance(value, float):
                setattr(text_config, key, 0.0)
    return config
