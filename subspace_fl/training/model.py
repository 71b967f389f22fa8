"""A pretrained model with LoRA layers and a head, into which adapters are loaded."""

import importlib.util
import re
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from peft.tuners.lora import LoraLayer
from torch import Tensor, nn
from transformers import BitsAndBytesConfig
from transformers.pytorch_utils import Conv1D

from subspace_fl.adapter import Adapter, rank_of, role
from subspace_fl.errors import UserError, listing, suggest
from subspace_fl.seeds import stream
from subspace_fl.training import fingerprint, hardware
from subspace_fl.training.checkpoint import Checkpoint, open_checkpoint
from subspace_fl.training.fast import accelerate
from subspace_fl.training.fast.graphs import Graphs
from subspace_fl.training.forward import Forward
from subspace_fl.training.stacks import FactorStacks, gradient_of

PEFT_PREFIX = "base_model.model."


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


class LoraModel:
    def __init__(self, spec: ModelSpec) -> None:
        self.spec = spec
        self.checkpoint = open_checkpoint(spec.model)
        self.device = hardware.choose_device(spec.device)
        base, self._missing = _load_base(self.checkpoint, spec, self.device)
        self.dtype: torch.dtype = base.dtype
        self._targets = lora_targets(base, spec.target_modules)
        self._heads = head_modules(base)
        self._task_type = "CAUSAL_LM" if base.can_generate() else "SEQ_CLS"
        self._conv1d = isinstance(base.get_submodule(self._targets[0]), Conv1D)
        self._draw_missing_backbone(base)
        self.fingerprint = fingerprint.take(base.base_model, self.checkpoint.tokenizer)
        for name in self._heads:
            base.get_submodule(name).float()
        if spec.gradient_checkpointing:
            base.activation_checkpointing_enable()

        self.peft: Any = get_peft_model(base, self.lora_config(rank=1, lora_alpha=1))
        self.module = base
        for name in self._heads:
            base.get_submodule(name).register_forward_pre_hook(lambda _, x: (x[0].float(), *x[1:]))
        self.lora_layers = [layer for layer in base.modules() if isinstance(layer, LoraLayer)]
        self.parameters, self._frozen = self._adapter_parameters()
        self.head = {name: p for name, p in self.parameters.items() if role(name) == "head"}
        for parameter in self.head.values():
            parameter.grad = torch.zeros_like(parameter)
        self._pristine = {
            name: parameter.detach().to("cpu", torch.float32, copy=True)
            for name, parameter in (self.parameters | self._frozen).items()
        }
        packs, self.path = accelerate(base) if spec.fast_path else (False, "plain path")
        graphs = None
        if (
            packs
            and self.device.type == "cuda"
            and not (spec.quantize or spec.gradient_checkpointing)
        ):
            graphs, self.path = Graphs(base, self.checkpoint.positions), f"{self.path}, CUDA graphs"
        self.forward = Forward(base, self.checkpoint.tokenizer, packs=packs, graphs=graphs)
        self._stacks_by_rank: dict[int, FactorStacks] = {}
        self.stacks = FactorStacks({}, self.device)  # of the adapter that is loaded

    @property
    def output_name(self) -> str:
        """The head's last matrix, which gives the logits."""
        return [name for name, tensor in self.head.items() if tensor.ndim == 2][-1]

    def is_new(self, name: str) -> bool:
        """Whether the checkpoint lacks this tensor of the head."""
        return name.removeprefix(PEFT_PREFIX) in self._missing

    def describe(self) -> str:
        precision = str(self.dtype).removeprefix("torch.") + ", 4-bit base" * self.spec.quantize
        return f"{hardware.describe(self.device)}, {precision}, {self.path}"

    def lora_config(self, rank: int, lora_alpha: float) -> LoraConfig:
        return LoraConfig(
            base_model_name_or_path=None,
            task_type=self._task_type,
            r=rank,
            lora_alpha=lora_alpha,
            lora_dropout=self.spec.lora_dropout,
            target_modules=list(self._targets),
            modules_to_save=list(self._heads) or None,
            fan_in_fan_out=self._conv1d,
        )

    def new_adapter(self, rank: int, seed: int) -> Adapter:
        """PEFT's usual start (A uniform, B zero) and a fresh head, drawn from the seed."""
        adapter = {}
        for name in self.parameters:
            tensor = self._pristine[name]
            if role(name) == "a":
                bound = tensor.shape[1] ** -0.5
                draw = stream(seed, name).uniform(-bound, bound, (rank, tensor.shape[1]))
                tensor = torch.from_numpy(draw).float()
            elif role(name) == "b":
                tensor = torch.zeros(tensor.shape[0], rank)
            elif self.is_new(name) and tensor.ndim == 2:
                tensor = self._random_weight(tensor, seed, name)
            adapter[name] = tensor
        return adapter

    def frozen_extras(self) -> Adapter:
        """Frozen weights that the checkpoint lacks (RoBERTa's pooler), which exports must hold."""
        return {name: self._pristine[name] for name in self._frozen}

    def load(self, adapter: Adapter, lora_alpha: float) -> None:
        """Make the model compute with `adapter`, at whatever rank it has."""
        if strange := adapter.keys() - self._pristine.keys() | self.parameters.keys() - adapter:
            raise UserError(f"The adapter does not fit {self.spec.model}: {listing(strange, 3)}.")
        values = self.frozen_extras() | adapter
        for name, parameter in (self.head | self._frozen).items():
            if values[name].shape != parameter.shape:
                raise UserError(f"The adapter's {name} has another shape than the model's.")
            parameter.data.copy_(values[name])
        for parameter in self.head.values():
            gradient_of(parameter).zero_()
        rank = rank_of(adapter)
        if rank not in self._stacks_by_rank:
            self._stacks_by_rank[rank] = FactorStacks(adapter, self.device)
        if self.stacks is not self._stacks_by_rank[rank]:
            self._stacks_by_rank[rank].bind(self.parameters)
        self.stacks = self._stacks_by_rank[rank]
        self.stacks.write(adapter)
        scale = lora_alpha / rank
        for layer in self.lora_layers:
            layer.scaling["default"] = scale

    def read(self) -> Adapter:
        """A copy of the adapter as it now is."""
        head = {name: tensor.detach().to("cpu", copy=True) for name, tensor in self.head.items()}
        found = self.stacks.read() | head
        return {name: found[name] for name in self.parameters}

    def _adapter_parameters(self) -> tuple[dict[str, nn.Parameter], dict[str, nn.Parameter]]:
        """The trainable parameters and the frozen extras, under the names that PEFT saves."""
        trainable, frozen = {}, {}
        for name, parameter in self.peft.named_parameters():
            if parameter.requires_grad:
                trainable[name.replace(".modules_to_save", "").replace(".default", "")] = parameter
            elif name.removeprefix(PEFT_PREFIX).replace(".base_layer", "") in self._missing:
                frozen[name] = parameter
        return trainable, frozen

    def _draw_missing_backbone(self, base: Any) -> None:
        """Draw a missing pooler from its name alone, so that every process has the same one."""
        missing = [name for name in self._missing if name.split(".")[0] not in self._heads]
        if lost := [name for name in missing if ".pooler." not in name]:
            raise UserError(f"{self.spec.model} lacks weights: {listing(sorted(lost), 3)}.")
        for name in missing:
            weight = base.get_parameter(name)
            if weight.ndim == 2:
                weight.data.copy_(self._random_weight(weight, name))

    def _random_weight(self, like: Tensor, *seed: int | str) -> Tensor:
        spread = getattr(self.checkpoint.config, "initializer_range", 0.02)
        # Values that bfloat16 holds exactly are the same at every precision.
        return torch.from_numpy(stream(*seed).normal(0, spread, like.shape)).bfloat16().float()


@lru_cache(maxsize=1)
def load_model(spec: ModelSpec) -> LoraModel:
    """The model for `spec`, loaded once per process."""
    with hardware.memory_advice():
        return LoraModel(spec)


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


def _load_base(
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
