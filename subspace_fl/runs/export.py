"""Merging a run's adapter into a model that plain Transformers loads."""

import re
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

from transformers.pytorch_utils import Conv1D

from subspace_fl.config.run_config import Config
from subspace_fl.model.lora import LoraModel
from subspace_fl.runs.folder import RunFolder
from subspace_fl.runs.peft_folder import save_tokenizer
from subspace_fl.runs.serving import TrainedRun


def export(folder: RunFolder, config: Config, target: Path) -> None:
    as_served = config.replace(fast_path=False, quantize=False, model_dropout=True, epsilon="none")
    run = TrainedRun(folder, as_served)
    run.model.load(run.saved, config.lora.lora_alpha)
    if config.machine.quantize:
        _round_base_to_four_bits(run.model)
    merged = run.model.peft.merge_and_unload()
    run.task.prepare_export(merged)
    if merged.can_generate():
        _drop_idle_settings(merged.generation_config)
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=target.parent, prefix=".export-") as scratch:
        draft = Path(scratch, "model")
        merged.save_pretrained(draft)
        save_tokenizer(draft, run.task)
        (draft / "training-config.toml").write_text(folder.config().to_toml(), "utf-8")
        draft.replace(target)


def _round_base_to_four_bits(model: LoraModel) -> None:
    """The adapter was trained on these weights. Merging into 4 bits would round it away."""
    from bitsandbytes.functional import dequantize_4bit

    quantized = LoraModel(replace(model.spec, machine=replace(model.spec.machine, quantize=True)))
    for name, weight in quantized.module.named_parameters():
        if hasattr(weight, "quant_state"):
            own = model.module.get_submodule(name.removesuffix(".weight"))
            rounded = dequantize_4bit(weight.data, weight.quant_state)
            own.weight.data.copy_(rounded.T if isinstance(own, Conv1D) else rounded)


def _drop_idle_settings(generation: Any) -> None:
    """Transformers loads, but will not save, a setting with no effect: `temperature` without
    `do_sample`, for one. Its complaint lists them."""
    try:
        generation.validate(strict=True)
    except ValueError as error:
        for name in re.findall(r"^- `(\w+)`", str(error), re.MULTILINE):
            setattr(generation, name, None)
