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
    losses = []
    for row in map(json.loads, Path(config["eval-data"]).read_text().splitlines()):
        if config["task"] == "classification":
            target = json.loads((folder / "adapter/labels.json").read_text()).index(row["label"])
            logits = model(**tokenizer(row["text"], return_tensors="pt")).logits[0]
        elif config["task"] == "instruction":
            turns = [{"role": "user", "content": row["instruction"]}]
            prompt = tokenizer.apply_chat_template(
                turns, add_generation_prompt=True, tokenize=False
            )
            end = "<|end|>" if "<|end|>" in prompt else tokenizer.eos_token
            losses += token_losses(
                model, tokenizer.encode(prompt), tokenizer.encode(row["response"] + end)
            ).tolist()
            continue
        elif names["base"].can_generate():
            context, target = tokenizer.encode(row["ctx"]), row["label"]
            logits = torch.stack(
                [
                    -token_losses(model, context, tokenizer.encode(f" {e}")).mean()
                    for e in row["endings"]
                ]
            )
        else:
            pairs = tokenizer(
                [(row["ctx"], e) for e in row["endings"]], padding=True, return_tensors="pt"
            )
            logits, target = model(**{k: v[None] for k, v in pairs.items()}).logits[0], row["label"]
        losses.append(-logits.log_softmax(0)[target].item())
    return sum(losses) / len(losses)


def token_losses(model, prompt, answer):
    logits = model(input_ids=torch.tensor([prompt + answer])).logits[0, len(prompt) - 1 : -1]
    return torch.nn.functional.cross_entropy(logits, torch.tensor(answer), reduction="none")


if __name__ == "__main__":
    sys.modules["subspace_fl"] = None  # importing it now fails
    torch.manual_seed(12345)
    torch.set_grad_enabled(False)
    print(json.dumps([loss_of(Path(folder)) for folder in sys.argv[1:]]))
