"""What is timed: real models on real rows or, offline, random ones of the same shapes."""

import csv
import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
import transformers
from tokenizers import Tokenizer, models

from subspace_fl.model.forward import Example
from subspace_fl.model.pretrained import open_pretrained
from subspace_fl.tasks import task_class
from subspace_fl.tasks.base.texts import LabelledText
from subspace_fl.tasks.instruction.messages import Conversation
from subspace_fl.tasks.multiple_choice import Question


def shape(family, width, inner, layers, heads, vocabulary, **more):
    sizes = {"hidden_size": width, "intermediate_size": inner, "num_hidden_layers": layers}
    return (
        {"model_type": family, "num_attention_heads": heads, "vocab_size": vocabulary}
        | sizes
        | more
    )


SMOL = shape("llama", 576, 1536, 30, 9, 49152, num_key_value_heads=3, tie_word_embeddings=True)
SHAPES = {
    "sentence-transformers/all-MiniLM-L6-v2": shape("bert", 384, 1536, 6, 12, 30522),
    "FacebookAI/roberta-base": shape("roberta", 768, 3072, 12, 12, 50265),
    "FacebookAI/roberta-large": shape("roberta", 1024, 4096, 24, 16, 50265),
    "HuggingFaceTB/SmolLM2-135M": SMOL,
    "HuggingFaceTB/SmolLM2-135M-Instruct": SMOL,
    "HuggingFaceTB/SmolLM-360M": shape("llama", 960, 2560, 32, 15, 49152, num_key_value_heads=5),
    "meta-llama/Llama-3.2-1B-Instruct": shape(
        "llama", 2048, 8192, 16, 32, 128256, num_key_value_heads=8
    ),
}


@dataclass(frozen=True)
class Workload:
    model: str
    kind: str  # one of the baseline's AUTO_CLASSES
    rows: int
    batch_size: int = 8
    dropout: float = 0.05
    clients: int = 0  # if any, the work is a whole Subspace-Reg round

    @property
    def task(self):
        return "multiple-choice" if self.kind.endswith("choice") else self.kind

    @property
    def auto_class(self):
        return task_class(self.task).auto_class(open_pretrained(self.model))

    def new_task(self):
        base, kind = open_pretrained(self.model), task_class(self.task)
        return kind(kind.tokenizer_for(base, legacy=False), base.max_length(0), base.causal)


WORKLOADS = {
    "banking77": Workload("sentence-transformers/all-MiniLM-L6-v2", "classification", 384, 16, 0.0),
    "encoder-choice": Workload("FacebookAI/roberta-base", "encoder-choice", 16),
    "causal-choice": Workload("HuggingFaceTB/SmolLM2-135M", "causal-choice", 16),
    "instruction": Workload("HuggingFaceTB/SmolLM2-135M-Instruct", "instruction", 16, dropout=0.0),
    "round": Workload("FacebookAI/roberta-large", "encoder-choice", 90, clients=3),
    "roberta-large": Workload("FacebookAI/roberta-large", "encoder-choice", 512),
    "smollm-360m": Workload("HuggingFaceTB/SmolLM-360M", "causal-choice", 512),
    "instruction-1b": Workload("meta-llama/Llama-3.2-1B-Instruct", "instruction", 256, dropout=0.0),
}
DEFAULTS = {"cpu": list(WORKLOADS)[:5], "cuda": list(WORKLOADS)[5:]}


def real_rows(work, data):
    """A seeded sample of the task's file in `data`, tokenised."""
    if work.kind == "classification":
        with (data / "banking77/train.csv").open() as file:
            rows = [LabelledText(row["text"]) for row in csv.DictReader(file)]
    elif work.kind == "instruction":
        rows = []
        for row in map(json.loads, (data / "dolly/train.jsonl").read_text().splitlines()):
            prompt = f"{row['instruction']}\n\n{row['context']}".strip()
            turns = {"user": prompt, "assistant": row["response"]}
            rows.append(Conversation([{"role": r, "content": text} for r, text in turns.items()]))
    else:
        lines = (data / "hellaswag-activitynet/train.jsonl").read_text().splitlines()
        rows = [
            Question(row["ctx"], row["endings"], int(row["label"]))
            for row in map(json.loads, lines)
        ]
    task = work.new_task()
    examples = task.encode(
        [rows[i] for i in np.random.default_rng(1).permutation(len(rows))[: work.rows]]
    )
    if work.kind == "classification":
        return [example._replace(target=index % 77) for index, example in enumerate(examples)]
    return examples


def random_rows(work, stretch=1.0):
    """Random tokens, with lengths spread like those of the real rows, times `stretch`."""
    random = np.random.default_rng(0)

    def tokens(median, spread, most=250):
        length = np.clip(stretch * random.lognormal(np.log(median), spread), 2, most)
        return random.integers(5, 30000, int(length))

    examples = []
    for index in range(work.rows):
        if work.kind == "classification":
            context, endings = tokens(13, 0.5, 500), [np.zeros(0, int)]
        elif work.kind == "instruction":
            context, endings = tokens(80, 0.8, 512), [tokens(55, 1.0, 512)]
        else:
            context, endings = tokens(27, 0.4), [tokens(12, 0.4) for _ in range(4)]
        ids = [np.concatenate([context, ending]) for ending in endings]
        marks = [np.arange(len(sequence)) >= len(context) for sequence in ids]
        examples.append(Example(ids, marks, index % (77 if work.kind == "classification" else 4)))
    return examples


def save_random_model(name, folder: Path, device="cpu"):
    config = transformers.AutoConfig.for_model(**SHAPES[name])
    auto = (
        transformers.AutoModelForCausalLM
        if config.model_type == "llama"
        else transformers.AutoModel
    )
    with torch.device(device):
        auto.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    words = Tokenizer(models.WordLevel({"<s>": 0, "<pad>": 1, "</s>": 2, "word": 3}, "word"))
    names = ["input_ids", "attention_mask"]
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, pad_token="<pad>", model_input_names=names
    )
    tokenizer.save_pretrained(folder)
    return str(folder)
