"""A pretrained model with LoRA layers and a head, into which adapters are loaded."""

from collections.abc import Collection
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from peft.tuners.lora import LoraLayer
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from subspace_fl.common.errors import Refusal, UserError, listing
from subspace_fl.common.seeds import stream
from subspace_fl.model import fingerprint, hardware, pooling
from subspace_fl.model.adapter import Adapter, is_trained, rank_of, role
from subspace_fl.model.fast import accelerate, packing
from subspace_fl.model.fast.graphs import Graphs, can_record
from subspace_fl.model.forward import Forward
from subspace_fl.model.loading import (
    ModelSpec,
    head_modules,
    load_base,
    lora_targets,
    output_tensors,
    replace_output,
)
from subspace_fl.model.pretrained import open_pretrained
from subspace_fl.model.stacks import FactorStacks, gradient_of
from subspace_fl.model.two_sided import TwoSided

PEFT_PREFIX = "base_model.model."
PEFT_TASKS = {
    "AutoModelForCausalLM": "CAUSAL_LM",
    "AutoModelForSeq2SeqLM": "SEQ_2_SEQ_LM",
    "AutoModelForTokenClassification": "TOKEN_CLS",
}


class LoraModel:
    @hardware.memory_advice()
    def __init__(self, spec: ModelSpec) -> None:
        self.spec = spec
        self.pretrained = open_pretrained(spec.model)
        self.device = hardware.choose_device(spec.machine.device)
        base, self._missing = load_base(self.pretrained, spec, self.device)
        self.dtype: torch.dtype = base.dtype
        self.saved_output: Adapter = {}  # the base model's own, with a row for each of its classes
        self.saved_classes = self.pretrained.classes(spec.auto_class)
        if spec.num_labels:
            output = replace_output(base, spec.num_labels)
            has_own = self.saved_classes and not self._missing & output.keys()
            if has_own and not spec.mean_pooling:
                self.saved_output = {PEFT_PREFIX + name: tensor for name, tensor in output.items()}
            self._missing |= output.keys()
        self._targets = lora_targets(base, spec)
        self._heads = head_modules(base)
        self._conv1d = isinstance(base.get_submodule(self._targets[0]), Conv1D)
        self._draw_missing_backbone(base)
        self.fingerprint = fingerprint.take(base.base_model, self.pretrained.tokenizer)
        # The head's last matrix, which gives the logits or the scores, and then its bias.
        self.output_names = [PEFT_PREFIX + name for name in output_tensors(base)]
        self.output_name = self.output_names[0] if self.output_names else ""
        self._pooling = pooling.install(base) if spec.mean_pooling else []
        for name in self._heads:
            base.get_submodule(name).float()
        if spec.machine.gradient_checkpointing:
            base.activation_checkpointing_enable()

        self.peft: Any = get_peft_model(base, self._lora_config(rank=1, lora_alpha=1))
        self.module = base
        for name in self._heads:
            base.get_submodule(name).register_forward_pre_hook(lambda _, x: (x[0].float(), *x[1:]))
        self.lora_layers = [layer for layer in base.modules() if isinstance(layer, LoraLayer)]
        self.parameters, self._frozen = self._adapter_parameters()
        self.head = {name: p for name, p in self.parameters.items() if role(name) == "head"}
        for parameter in self.head.values():
            parameter.grad = torch.zeros_like(parameter)
        linears = (part for part in base.modules() if isinstance(part, nn.Linear))
        self.adapter_linears = [linear for linear in linears if linear.weight.requires_grad]
        self._pristine = {
            name: parameter.detach().to("cpu", torch.float32, copy=True)
            for name, parameter in (self.parameters | self._frozen).items()
        }
        packs, self.path = False, "plain path"
        if spec.machine.fast_path:
            packs, self.path = accelerate(base, mean_pooling=spec.mean_pooling)
        graphs, saves_memory = None, spec.machine.quantize or spec.machine.gradient_checkpointing
        if packs and self.device.type == "cuda" and not saves_memory and can_record(base.config):
            graphs, self.path = Graphs(base, self.pretrained.positions), f"{self.path}, CUDA graphs"
        # Whether rows in one pass are known not to touch, and each layer's tokens to be theirs.
        self.keeps_rows_apart = packs and can_record(base.config) and not spec.machine.quantize
        self.forward = (TwoSided if base.config.is_encoder_decoder else Forward)(
            base,
            self.pretrained.tokenizer,
            max_tokens=spec.machine.max_tokens_per_pass,
            packs=packs,
            graphs=graphs,
        )
        if not packing.supports(base) and not self.forward.try_out(self.pretrained.tokenizer):
            self.path = "one row at a time (padding changes this model's output)"
        self._stacks_by_rank: dict[int, FactorStacks] = {}
        self.stacks = FactorStacks({}, self.device)  # of the adapter that is loaded

    def is_new(self, name: str) -> bool:
        """Whether the base model lacks this tensor of the head."""
        return name.removeprefix(PEFT_PREFIX) in self._missing

    def describe(self) -> str:
        precision = (
            str(self.dtype).removeprefix("torch.") + ", 4-bit base" * self.spec.machine.quantize
        )
        return f"{hardware.describe(self.device)}, {precision}, {self.path}"

    def saved_config(self, rank: int, lora_alpha: float) -> LoraConfig:
        """With which stock PEFT builds this model from the base."""
        config = self._lora_config(rank, lora_alpha)
        if self._pooling:
            config.layer_replication = pooling.replication(self.module.config.num_hidden_layers)
            config.modules_to_save += self._pooling
        return config

    def pooling_weights(self) -> Adapter:
        """They are the same in every run, so only a saved adapter holds them."""
        return {
            f"{PEFT_PREFIX}{module}.{name}": tensor.detach().to("cpu", torch.float32)
            for module in self._pooling
            for name, tensor in self.module.get_submodule(module).named_parameters()
        }

    def without_pooling(self, saved: Adapter) -> Adapter:
        fixed = tuple(f"{PEFT_PREFIX}{module}." for module in self._pooling)
        return {name: tensor for name, tensor in saved.items() if not name.startswith(fixed)}

    def _lora_config(self, rank: int, lora_alpha: float) -> LoraConfig:
        return LoraConfig(
            base_model_name_or_path=None,
            task_type=PEFT_TASKS.get(self.spec.auto_class, "SEQ_CLS"),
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
        """Frozen weights that the base model lacks (RoBERTa's pooler), which exports must hold."""
        return {name: self._pristine[name] for name in self._frozen}

    def check_fit(self, adapter: Adapter, ranks: Collection[int], *, or_head: bool = False) -> None:
        """Refuse an adapter from elsewhere unless it has exactly this model's tensors."""
        is_whole = self.parameters.keys() <= adapter.keys() <= self._pristine.keys()
        is_head = or_head and adapter.keys() in (self.head.keys(), set(self.output_names))
        if not (is_whole or is_head) or not any(self._shapes_fit(adapter, r) for r in ranks):
            raise Refusal("it was sent an adapter that does not fit the run's model and rank")
        if not all(tensor.isfinite().all() for tensor in adapter.values()):
            raise Refusal("it was sent an adapter with NaN or infinity in it")

    def _shapes_fit(self, adapter: Adapter, rank: int) -> bool:
        for name, tensor in adapter.items():
            own = self._pristine[name].shape
            if tensor.shape != {"a": (rank, own[-1]), "b": (own[0], rank)}.get(role(name), own):
                return False
        return True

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
            in_order = {name: adapter[name] for name in self.parameters}
            self._stacks_by_rank[rank] = FactorStacks(in_order, self.device)
        if self.stacks is not self._stacks_by_rank[rank]:
            self._stacks_by_rank[rank].bind(self.parameters)
        self.stacks = self._stacks_by_rank[rank]
        self.stacks.write(adapter)
        scale = lora_alpha / rank
        for layer in self.lora_layers:
            layer.scaling["default"] = scale

    def train_only(self, names: Collection[str]) -> None:
        chosen = set(names)
        for name, parameter in self.parameters.items():
            parameter.requires_grad_(name in chosen)

    def read(self, factors: str = "ab") -> Adapter:
        """A copy of the head and of these factors as they now are."""
        head = {name: tensor.detach().to("cpu", copy=True) for name, tensor in self.head.items()}
        found = self.stacks.read() | head
        return {name: found[name] for name in self.parameters if is_trained(name, factors)}

    def _adapter_parameters(self) -> tuple[dict[str, nn.Parameter], dict[str, nn.Parameter]]:
        """The trainable parameters and the frozen extras, under the names that PEFT saves."""
        trainable, frozen = {}, {}
        for name, parameter in self.peft.named_parameters():
            if parameter.requires_grad:
                trainable[name.replace(".modules_to_save", "").replace(".default", "")] = parameter
            elif self.is_new(name.replace(".base_layer", "")) and not self._pooling:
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
        spread = getattr(self.pretrained.config, "initializer_range", 0.02)
        # Values that bfloat16 holds exactly are the same at every precision.
        return torch.from_numpy(stream(*seed).normal(0, spread, like.shape)).bfloat16().float()


class ModelSlot:
    """Room for one model, so that the next run or request that needs the same one finds it."""

    def __init__(self) -> None:
        self._model: LoraModel | None = None

    def get(self, spec: ModelSpec) -> LoraModel:
        if self._model is None or self._model.spec != spec:
            self._model = None  # two may not fit
            self._model = LoraModel(spec)
        return self._model
