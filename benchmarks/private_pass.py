"""Time a private step beside our plain pass and Opacus on stock PEFT, over the same rows.

    python benchmarks/private_pass.py [WORKLOAD...] [--data DIR] [--device cuda]

Unless named, the precision is the one that we would choose. There is no dropout, and each figure
is the best of three timings.
"""

import argparse
import secrets
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
import workloads
from baseline_app.stock import Stock
from speed import seconds

from subspace_fl.config.keys import Machine, Schedule
from subspace_fl.model.adapter import role
from subspace_fl.model.loading import ModelSpec
from subspace_fl.model.lora import LoraModel
from subspace_fl.privacy import noise
from subspace_fl.training import Objective, loop, private

ROWS = {"banking77": 512, "instruction": 16}
OPACUS_ROWS_AT_ONCE = {"banking77": (4, 8, 16), "instruction": (1, 2)}


def our_jobs(model, task, rows):
    start = model.new_adapter(rank=8, seed=0)
    one_step = Schedule(batch_size=len(rows), learning_rate=1e-4, head_learning_rate=1e-4)

    def plain(schedule):
        model.load(start, 16)
        loop.train(model, task, rows, Objective(), schedule, seed=0)

    def privately():
        model.load(start, 16)
        model.train_only([n for n in start if role(n) != "head" or n == model.output_name])
        total = private.bounded_gradient(model, task, rows, np.arange(len(rows))[:, None])
        for tensor in total.values():
            noise.add(tensor, 1.0, secrets.token_bytes)

    return {
        "private": privately,
        "plain, in one step": lambda: plain(one_step),
        "plain, in batches of 8": lambda: plain(replace(one_step, batch_size=8)),
    }


def opacus_job(stock, rows, rows_at_once):
    """One step, whose clipped gradients add up over passes as in Opacus's BatchMemoryManager."""
    from opacus.optimizers import DPOptimizer

    trained = [parameter for parameter in stock.model.parameters() if parameter.requires_grad]
    settings = {"noise_multiplier": 1.0, "max_grad_norm": 1.0, "expected_batch_size": len(rows)}
    optimizer = DPOptimizer(torch.optim.SGD(trained, lr=1e-9), loss_reduction="sum", **settings)

    def job():
        for start in range(0, len(rows), rows_at_once):
            stock.summed_loss(rows[start : start + rows_at_once]).backward()
            optimizer.signal_skip_step(start + rows_at_once < len(rows))
            optimizer.step()
            optimizer.zero_grad()

    return job


def hooked_stock(work, dtype, device):
    from opacus import GradSampleModule

    stock = Stock(work.model, work.kind, dtype=dtype, device=device)
    GradSampleModule(stock.model.train(), loss_reduction="sum")
    for module in stock.model.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0.0
    return stock


def compare(name, work, rows, device):
    classes = 77 if work.kind == "classification" else 0
    spec = ModelSpec(work.model, work.auto_class, classes, Machine(device))
    model = LoraModel(replace(spec, mean_pooling=bool(classes)))
    jobs = our_jobs(model, work.new_task(), rows)
    stock = hooked_stock(work, model.dtype, device)
    for size in OPACUS_ROWS_AT_ONCE[name]:
        jobs[f"Opacus, {size} rows at once"] = opacus_job(stock, rows, size)
    if model.dtype != torch.float32:
        usual = hooked_stock(work, torch.float32, device)
        jobs["Opacus in float32"] = opacus_job(usual, rows, OPACUS_ROWS_AT_ONCE[name][0])
    timings = [{label: seconds(job, device) for label, job in jobs.items()} for _ in range(3)]
    best = {label: min(timing[label] for timing in timings) for label in jobs}
    print(f"{name}: {len(rows)} rows, {model.describe()}")
    for label, time in best.items():
        print(f"  {label:<26}{time:6.2f} s {time / best['private']:6.2f}x the private step")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("workloads", nargs="*", default=list(ROWS))
    parser.add_argument("--data", type=Path, help="holds banking77/ and dolly/; else random rows")
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args()
    for name in options.workloads:
        work = replace(workloads.WORKLOADS[name], rows=ROWS[name])
        with tempfile.TemporaryDirectory() as folder:
            if options.data:
                rows = workloads.real_rows(work, options.data)
            else:
                model = workloads.save_random_model(work.model, Path(folder), options.device)
                work, rows = replace(work, model=model), workloads.random_rows(work)
            compare(name, work, rows, options.device)


if __name__ == "__main__":
    main()
