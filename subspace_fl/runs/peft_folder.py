"""A run's `adapter/`: stock PEFT's files, with the tokenizer, the labels and a model card."""

import copy
import json
import tempfile
from pathlib import Path
from typing import Any

from safetensors.torch import save

from subspace_fl.adapter import Adapter
from subspace_fl.config import Config, items
from subspace_fl.runs import files
from subspace_fl.runs.folder import ADAPTER_WEIGHTS
from subspace_fl.tasks import Instruction, Task
from subspace_fl.training.model import LoraModel

CARD_KEYS = (
    *("task", "strategy", "mu", "mu-share", "basis-alpha", "lambda", "rank", "lora-alpha"),
    *("num-server-rounds", "fraction-train", "server-momentum", "averaging", "local-epochs"),
    *("max-local-examples", "batch-size", "learning-rate", "head-learning-rate", "model-dropout"),
    *("max-length", "quantize", "seed"),
)
CARD = """\
---
library_name: peft
{base_line}tags: [lora, federated-learning, subspace-fl]
---

# A LoRA adapter for {task}

Trained with subspace-fl for {rounds} federated rounds: each client trained on its own rows, and a
server combined their adapters. There was no differential privacy, so the adapter may reveal its
training text.

## Use

```python
from peft import PeftModel
from transformers import {auto_class}

base = {auto_class}.from_pretrained({arguments}){padding}
model = PeftModel.from_pretrained(base, "path/to/this/folder")
```

{notes}

## Training

```json
{settings}
```

## Scores on held-out rows

```json
{scores}
```
"""
NOTES = {
    "classification": "`labels.json` names the classes, in the order of the logits.",
    "multiple-choice": (
        "An encoder scores each (context, choice) pair. A causal model's score is the mean "
        "log-probability of a space and the choice, after the context."
    ),
    "instruction": "Prompt it through the chat template of the tokenizer in this folder.",
}


def write_description(folder: Path, config: Config, model: LoraModel, task: Task) -> None:
    """All that stays the same from round to round."""
    folder.mkdir(exist_ok=True)
    lora = model.lora_config(config.rank, config.lora_alpha)
    lora.base_model_name_or_path, lora.inference_mode = config.model, True
    with tempfile.TemporaryDirectory() as scratch:
        lora.save_pretrained(scratch)
        tokenizer_to_save(task).save_pretrained(scratch)
        for file in Path(scratch).rglob("*.*"):
            (target := folder / file.relative_to(scratch)).parent.mkdir(exist_ok=True)
            files.write_whole(target, file.read_bytes())
    if config.labels:
        files.write_json(folder / "labels.json", items(config.labels))


def tokenizer_to_save(task: Task) -> Any:
    tokenizer = copy.copy(task.tokenizer)
    tokenizer.model_max_length = task.max_length
    if isinstance(task, Instruction):
        tokenizer.chat_template = task.chat.template
    return tokenizer


def write_weights(folder: Path, adapter: Adapter) -> None:
    files.write_whole(folder / ADAPTER_WEIGHTS, save(adapter, {"format": "pt"}))


def write_card(folder: Path, config: Config, model: LoraModel, row: dict[str, Any]) -> None:
    if model.module.can_generate():
        auto_class = "AutoModelForCausalLM"
    elif config.task == "classification":
        auto_class = "AutoModelForSequenceClassification"
    else:
        auto_class = "AutoModelForMultipleChoice"
    options: dict[str, Any] = {"num_labels": model.spec.num_labels} if config.labels else {}
    padding = ""
    if not model.module.can_generate():
        options["ignore_mismatched_sizes"] = True  # the adapter replaces any head that it has
        if model.checkpoint.causal:
            pad = model.checkpoint.tokenizer.pad_token_id
            padding = f"\nbase.config.get_text_config().pad_token_id = {pad}"
    settings = {"model": config.model, "data": Path(config.data).name}
    if config.evaluation == "federated" and config.data == Config().data:
        del settings["data"]  # a deployed server is not told
    settings |= {key: config.as_dict()[key] for key in CARD_KEYS}
    scores = {key: row[key] for key in ("loss", "accuracy", "perplexity") if key in row}
    card = CARD.format(
        base_line=""
        if Path(config.model).is_absolute()
        else f"base_model: {json.dumps(config.model)}\n",
        task=config.task,
        rounds=row["round"],
        auto_class=auto_class,
        arguments=", ".join([repr(config.model), *(f"{k}={v}" for k, v in options.items())]),
        padding=padding,
        notes=NOTES[config.task],
        settings=json.dumps(settings, indent=2),
        scores=json.dumps(scores, indent=2),
    )
    files.write_whole(folder / "README.md", card)
