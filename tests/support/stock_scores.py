"""Scores adapters with Transformers and PEFT alone. Run as a script, it prints each run's loss."""

import json
import sys
import tomllib
from pathlib import Path

import torch
import transformers
from peft import PeftModel


def loss_of(folder):
    config = tomllib.loads((folder / "config.toml").read_text())
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder / "adapter")
    card = (folder / "adapter/README.md").read_text().split("```python")[1].split("```")[0]
    exec(card.replace("path/to/this/folder", str(folder / "adapter")), names := {})
    model = names["model"].eval()
    assert isinstance(model, PeftModel)
    if (labels := folder / "adapter/labels.json").exists():
        config["labels"] = json.loads(labels.read_text())
    losses_of = globals()[config["task"].replace("-", "_")]
    rows = map(json.loads, Path(config["eval-data"]).read_text().splitlines())
    return (
        torch.cat([losses_of(model, tokenizer, row, config).view(-1) for row in rows]).mean().item()
    )


def logits_of(model, tokenizer, row):
    return model(**tokenizer(row["text"], return_tensors="pt")).logits[0]


def classification(model, tokenizer, row, config):
    return -logits_of(model, tokenizer, row).log_softmax(0)[config["labels"].index(row["label"])]


def multi_label(model, tokenizer, row, config):
    signs = torch.tensor([1 if label in row["labels"] else -1 for label in config["labels"]])
    return -(signs * logits_of(model, tokenizer, row)).sigmoid().log().sum()


def regression(model, tokenizer, row, config):
    low, high = json.loads(config["label-range"])
    return (4 * (logits_of(model, tokenizer, row) - row["label"]) / (high - low)) ** 2


def token_classification(model, tokenizer, row, config):
    inputs = tokenizer(" ".join(row["tokens"]), return_tensors="pt")
    firsts = [inputs.word_ids().index(word) for word in range(len(row["tokens"]))]
    tags = list(map(config["labels"].index, row["ner_tags"]))
    return -model(**inputs).logits[0].log_softmax(1)[firsts, tags]


def text(model, tokenizer, row, config):
    ids = torch.tensor([tokenizer.encode(row["text"] + tokenizer.eos_token)])
    return model(input_ids=ids, labels=ids).loss.repeat(ids.shape[1] - 1)


def instruction(model, tokenizer, row, config):
    if model.config.is_encoder_decoder:
        inputs = tokenizer(row["instruction"], text_target=row["response"], return_tensors="pt")
        return model(**inputs).loss.repeat(inputs.labels.shape[1])
    turns = [{"role": "user", "content": row["instruction"]}]
    prompt = tokenizer.apply_chat_template(turns, add_generation_prompt=True, tokenize=False)
    end = "<|end|>" if "<|end|>" in prompt else tokenizer.eos_token
    return token_losses(model, tokenizer.encode(prompt), tokenizer.encode(row["response"] + end))


def preference(model, tokenizer, row, config):
    def margin():
        answered = (
            {"instruction": row["prompt"], "response": row[k]} for k in ("chosen", "rejected")
        )
        chosen, rejected = (-instruction(model, tokenizer, own, config).sum() for own in answered)
        return chosen - rejected

    with model.disable_adapter():
        before = margin()
    return -(config["dpo-beta"] * (margin() - before)).sigmoid().log()


def multiple_choice(model, tokenizer, row, config):
    if model.can_generate():
        context, endings = tokenizer.encode(row["ctx"]), [f" {e}" for e in row["endings"]]
        logits = torch.stack(
            [-token_losses(model, context, tokenizer.encode(e)).mean() for e in endings]
        )
    else:
        pairs = tokenizer(
            [(row["ctx"], e) for e in row["endings"]], padding=True, return_tensors="pt"
        )
        logits = model(**{k: v[None] for k, v in pairs.items()}).logits[0]
    return -logits.log_softmax(0)[row["label"]]


def token_losses(model, prompt, answer):
    logits = model(input_ids=torch.tensor([prompt + answer])).logits[0, len(prompt) - 1 : -1]
    return torch.nn.functional.cross_entropy(logits, torch.tensor(answer), reduction="none")


if __name__ == "__main__":
    sys.modules["subspace_fl"] = None  # importing it now fails
    torch.manual_seed(12345)
    torch.set_grad_enabled(False)
    print(json.dumps([loss_of(Path(folder)) for folder in sys.argv[1:]]))
