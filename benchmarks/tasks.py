"""Each task with its defaults: ten skewed clients, `centralized`, and a stock Trainer or TRL run.

    python benchmarks/tasks.py DIR [TASK...] [--share 0.2] [--rounds 10]

DIR holds ncbi-disease/, go-emotions/, polite-answers/ and dolly/. All three sides train on the same
rows as often, in float32, in batches of eight. It needs the `dev` extra.
"""

import argparse
import csv
import json
import logging
import math
import random
import tempfile
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path

import stock_trainer
from speed import in_new_process

from subspace_fl.compare.yardsticks import runs_for
from subspace_fl.config.formats import History
from subspace_fl.config.run_config import parse, split_assignment
from subspace_fl.runs.folder import RunFolder
from subspace_fl.runs.gain import headline
from subspace_fl.server_app import run_in_process
from subspace_fl.tasks.instruction.template import PLAIN_TEMPLATE

ENCODER, CAUSAL = "sentence-transformers/all-MiniLM-L6-v2", "distilbert/distilgpt2"
# The model, the folder, its two files, and the stock run's learning rate.
WORK = {
    "token-classification": (ENCODER, "ncbi-disease", "train.jsonl", "test.jsonl", 1e-3),
    "multi-label": (ENCODER, "go-emotions", "train.csv", "test.csv", 1e-3),
    "regression": (ENCODER, "dolly", "train.jsonl", "validation.jsonl", 3e-4),
    "preference": (CAUSAL, "polite-answers", "train.jsonl", "test.jsonl", 3e-4),
    "text": (CAUSAL, "dolly", "train.jsonl", "validation.jsonl", 3e-4),
}
SIDES = ("federated", "centralized", "stock")


def read(task, file):
    with file.open() as lines:
        rows = list(csv.DictReader(lines) if file.suffix == ".csv" else map(json.loads, lines))
    if task == "regression":  # how long will the answer to an instruction be?
        return [{"text": r["instruction"], "label": math.log(len(r["response"]))} for r in rows]
    return (
        [{"text": r["context"]} for r in rows if r["context"].strip()] if task == "text" else rows
    )


def ours(config, side):
    """The seconds that its rounds took, and its scores."""
    config = runs_for("centralized", config, History())[""] if side == "centralized" else config
    folder = RunFolder(run_in_process(config, report=False))
    return folder.progress()["seconds"], folder.metrics()[-1]


def stock(task, train, test, rounds, scratch):
    model, *_, rate = WORK[task]
    options = {"output_dir": scratch, "learning_rate": rate, "num_train_epochs": rounds}
    options |= {"save_strategy": "no", "disable_tqdm": True, "bf16": False, "report_to": []}
    run = getattr(stock_trainer, task.replace("-", "_"))
    run = partial(run, chat_template=PLAIN_TEMPLATE) if task == "preference" else run
    with redirect_stdout(None):
        return run(model, train, test, options | {"dataloader_pin_memory": False})


def measure(task, options, scratch):
    model, folder, *names, _ = WORK[task]
    both = (read(task, options.data / folder / name) for name in names)
    train, test = ([r for r in rows if len(r.get("text", "")) <= options.longest] for rows in both)
    train = random.Random(0).sample(train, round(options.share * len(train)))
    test = test[: options.test_rows]
    keys = {"model": model, "precision": "float32", "eval-every": 0}
    keys |= {"num-server-rounds": options.rounds} | dict(map(split_assignment, options.set))
    for key, rows in (("data", train), ("eval-data", test)):
        (file := Path(scratch, f"{key}.jsonl")).write_text("\n".join(map(json.dumps, rows)))
        keys[key] = str(file)
    for side in options.side or SIDES:
        if side == "stock":
            seconds, scores = in_new_process(stock, task, train, test, options.rounds, scratch)
        else:
            config = parse(keys | {"output-dir": f"{scratch}/{side}"})
            seconds, scores = in_new_process(ours, config, side)
        shown = dict.fromkeys((headline([scores]), "loss"))
        result = ", ".join(f"{key} {scores[key]:.3f}" for key in shown if key in scores)
        print(f"| {task} | {len(train):,} | {side} | {result} | {seconds:.1f} |", flush=True)


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("data", type=Path)
    parser.add_argument("tasks", nargs="*", help=", ".join(WORK))
    parser.add_argument("--share", type=float, default=1.0, help="of the training rows")
    parser.add_argument("--longest", type=int, default=math.inf, help="characters in a text")
    parser.add_argument("--test-rows", type=int)
    parser.add_argument("--rounds", type=int, default=10, help="and the stock run's epochs")
    parser.add_argument("--side", action="append", choices=SIDES)
    parser.add_argument("--set", action="append", default=[], help="a key of our runs")
    options = parser.parse_args()
    print("| task | rows | side | scores | seconds |\n" + "| --- " * 5 + "|")
    for task in options.tasks or WORK:
        with tempfile.TemporaryDirectory() as scratch:
            measure(task, options, scratch)
