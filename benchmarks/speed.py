"""Time subspace-fl beside stock Transformers + PEFT, on the same rows, steps and dropout.

    python benchmarks/speed.py [WORKLOAD...] [--data DIR]

Without --data it uses random weights and tokens, and needs no Flower, `datasets` or network.
"""

import argparse
import logging
import multiprocessing
import resource
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent))  # for a machine that has not installed it

import torch
import transformers
import workloads
from baseline_app.stock import Stock, dense_round

from subspace_fl.config.keys import Machine, Schedule
from subspace_fl.lowrank import svd, weighted_sum
from subspace_fl.model import hardware
from subspace_fl.model.adapter import layer_groups, stack, unstack
from subspace_fl.model.fast.linear import FrozenWeight
from subspace_fl.model.loading import ModelSpec
from subspace_fl.model.lora import LoraModel
from subspace_fl.server import diagnostics
from subspace_fl.training import Objective, loop, scoring, stack_penalty

PAPER = Objective(mu=0.05, b_pull=0.01, decay=1e-5)


def in_new_process(function, *arguments):
    """So that peak memory is one side's own. Forking spares the imports."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(function, *arguments).result()


def seconds(function, device):
    wait = torch.cuda.synchronize if device == "cuda" else lambda: None
    wait()
    started = time.perf_counter()
    function()
    wait()
    return time.perf_counter() - started


def peak_gigabytes(device):
    if device == "cuda":
        return torch.cuda.max_memory_allocated() / 1e9
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6


def best_rate(precision, device):
    """Operations a second, on the best of several shapes and of PyTorch's and oneDNN's products."""
    rates, dtype = [], getattr(torch, precision)
    for size in (4096, 8192) if device == "cuda" else (512, 1024, 1536):
        x, weight = torch.randn(2, size, size, dtype=dtype, device=device)
        frozen = FrozenWeight(weight, pack=True)
        for product in (partial(torch.mm, x, weight), partial(frozen.apply, x)):
            rates.append(2 * size**3 / min(seconds(product, device) for _ in range(8)))
    return max(rates)


def forward_operations(model, rows):
    """The frozen weights' products that real tokens need, with a shared context counted once."""
    weights = [layer.base_layer.weight.numel() for layer in model.lora_layers]
    sequences = sum(len(row.ids) for row in rows)
    tokens = sum(len(ids) for row in rows for ids in row.ids)
    if not model.module.can_generate():  # the last three products and the pooler see first tokens
        return 2 * (tokens * sum(weights[:-4]) + sequences * sum(weights[-4:]))
    tokens -= sum((len(row.ids) - 1) * int(row.marks[0].argmax()) for row in rows)
    scored = sum(int(marks.sum()) for row in rows for marks in row.marks)
    return 2 * (tokens * sum(weights) + scored * model.module.lm_head.weight.numel())


def time_ours(work, rows, precision, options):
    machine = Machine(
        options.device,
        precision,
        gradient_checkpointing=options.checkpointing,
        max_tokens_per_pass=options.tokens,
    )
    classes = 77 if work.kind == "classification" else 0
    spec = ModelSpec(work.model, work.auto_class, classes, machine, (), work.dropout, True)
    model, task = LoraModel(spec), work.new_task()
    start = model.new_adapter(options.rank, seed=0)
    schedule = Schedule(
        batch_size=work.batch_size,
        learning_rate=1e-4,
        head_learning_rate=1e-4,
    )
    extras = [0.0]  # seconds in the penalty, aggregation and diagnostics

    def timed_penalty(*arguments, gradient=stack_penalty.penalty_gradient):
        started = time.perf_counter()
        result = gradient(*arguments)
        extras[0] += time.perf_counter() - started
        return result

    def train(own, objective):
        model.load(start, 16)
        return loop.train(model, task, own, objective, schedule, seed=0)[0]

    def whole_round():
        clients = [train(rows[k :: work.clients], PAPER) for k in range(work.clients)]
        weights, after = [1 / work.clients] * work.clients, dict(start)
        started = time.perf_counter()
        for layers in layer_groups(start, work.clients):
            total = weighted_sum([stack(client, layers) for client in clients], weights)
            after |= unstack(svd(total, options.rank).orthonormal_b(), layers)
        diagnostics.measure(clients, weights, start, after)
        extras[0] += time.perf_counter() - started

    train(rows[:2], Objective())
    stack_penalty.penalty_gradient = timed_penalty
    if work.clients:
        times = [seconds(whole_round, options.device)]
    else:
        jobs = (
            lambda: train(rows, Objective()),
            lambda: scoring.evaluate(model, task, rows),
        )
        times = [seconds(job, options.device) for job in jobs]
    operations = (2 if work.clients else 3) * forward_operations(model, rows)
    return times, peak_gigabytes(options.device), operations, extras[0]


def time_stock(work, rows, precision, options, rows_at_once):
    dtype = getattr(torch, precision)
    hardware.avoid_cudnn_attention()  # as we do, or it would be several times slower
    stock = Stock(
        work.model,
        work.kind,
        dtype=dtype,
        device=options.device,
        rank=options.rank,
        dropout=work.dropout,
    )

    def batches(own):
        steps = loop.batches(len(own), Schedule(batch_size=work.batch_size), seed=0)
        return [[own[index] for index in step] for step in steps]

    stock.train([rows[:2]], rows_at_once)
    if work.clients:
        clients = [batches(rows[k :: work.clients]) for k in range(work.clients)]
        jobs = [lambda: dense_round(stock, clients, rows_at_once)]
    else:
        jobs = [
            lambda: stock.train(batches(rows), rows_at_once),
            lambda: stock.evaluate(rows, rows_at_once),
        ]
    return [seconds(job, options.device) for job in jobs], peak_gigabytes(options.device)


def best_stock(work, rows, precision, options):
    """The baseline's seconds, each part at its best pass size; and memory at training's best."""
    sizes = [4, 16, 64] if work.kind == "classification" else [1, work.batch_size]
    if options.device == "cuda":  # where dividing a batch never pays
        sizes = [max(32, work.batch_size)]
    if work.clients:  # a dense round is too slow to try twice, so choose on one batch
        trial = replace(work, clients=0), rows[: work.batch_size], precision, options
        sizes = [min(sizes, key=lambda size: in_new_process(time_stock, *trial, size)[0][0])]
    results = [in_new_process(time_stock, work, rows, precision, options, size) for size in sizes]
    return sum(map(min, zip(*(times for times, _ in results), strict=True))), min(results)[1]


def default_precision(work, device):
    base = workloads.open_pretrained(work.model)
    with torch.device("meta"):
        parameters = base.model_class(work.auto_class)(base.config).num_parameters()
    return str(hardware.choose_dtype("auto", torch.device(device), parameters)).removeprefix(
        "torch."
    )


def main(options):
    device = torch.device(options.device)
    precisions = options.precision or [
        "float32",
        *["bfloat16"] * in_new_process(hardware.has_bfloat16, device),
    ]
    rates = {
        precision: in_new_process(best_rate, precision, options.device) for precision in precisions
    }
    print(
        in_new_process(hardware.describe, device),
        {k: f"{v / 1e9:.0f} GFLOPS" for k, v in rates.items()},
    )
    print(
        "| work | ours / stock | seconds | speed-up | share of floor | peak GB |\n"
        + "| --- " * 6
        + "|"
    )
    for name in options.workloads or workloads.DEFAULTS[options.device]:
        with tempfile.TemporaryDirectory() as folder:
            work = workloads.WORKLOADS[name]
            if options.data:
                rows = in_new_process(workloads.real_rows, work, options.data)
            else:
                rows = workloads.random_rows(work, options.stretch)
                work = replace(
                    work,
                    model=in_new_process(
                        workloads.save_random_model, work.model, folder, options.device
                    ),
                )
            ours = {p: in_new_process(time_ours, work, rows, p, options) for p in precisions}
            stock = {
                p: best_stock(work, rows, p, options)
                for p in precisions[: 1 if work.clients else None]
            }
            pairs = [(precision, precision) for precision in stock]
            pairs.append((in_new_process(default_precision, work, options.device), "float32"))
        for own, other in dict.fromkeys(pairs):
            if own in ours and other in stock:
                times, peak, operations, extras = ours[own]
                total, (their_total, their_peak) = sum(times), stock[other]
                label = name + f" ({extras / total:.1%} in the method)" * bool(work.clients)
                kinds = f"{own} / {other}" + " (defaults)" * ((own, other) == pairs[-1])
                print(
                    f"| {label} | {kinds} | {total:.1f} / {their_total:.1f} | "
                    f"{their_total / total:.1f}x | {operations / rates[own] / total:.0%} | "
                    f"{peak:.1f} / {their_peak:.1f} |",
                    flush=True,
                )


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    transformers.logging.disable_progress_bar()
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("workloads", nargs="*", help=", ".join(workloads.WORKLOADS))
    parser.add_argument(
        "--data", type=Path, help="holds banking77/, dolly/ and hellaswag-activitynet/"
    )
    parser.add_argument("--device", default="cuda" if torch.cuda.device_count() else "cpu")
    parser.add_argument("--precision", action="append", choices=["float32", "bfloat16"])
    parser.add_argument("--rank", type=int, default=8)
    parser.add_argument(
        "--stretch", type=float, default=1.0, help="multiplies the random rows' lengths"
    )
    parser.add_argument("--tokens", type=int, default=0, help="our max-tokens-per-pass")
    parser.add_argument("--checkpointing", action="store_true", help="our gradient-checkpointing")
    main(parser.parse_args())
