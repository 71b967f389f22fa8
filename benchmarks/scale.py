"""Memory and the server's share of the time, as rows, rounds, clients and the model grow.

python benchmarks/scale.py [rows] [rounds] [clients] [llama-8b]
"""

import json
import os
import resource
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil
import torch
from speed import in_new_process

from subspace_fl.client.work import Client
from subspace_fl.config.run_config import parse
from subspace_fl.experiment import prepare
from subspace_fl.server import steps
from subspace_fl.server.recorder import Recorder
from subspace_fl.server.screening import screen
from subspace_fl.server_app import run_in_process
from subspace_fl.strategies import SubspaceReg
from subspace_fl.transport.messages import Reply

WORDS = [
    "card",
    "bank",
    "lost",
    "money",
    "transfer",
    "where",
    "when",
    "my",
    "the",
    "is",
    "not",
    "why",
    "pending",
    "refund",
    "cash",
    "fee",
]


def peak_megabytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3


def config_with_rows(folder, count):
    random, path = np.random.default_rng(0), folder / f"rows-{count}.jsonl"
    with path.open("w") as file:
        for index in range(count):
            text = " ".join(WORDS[word] for word in random.integers(0, len(WORDS), 12))
            file.write(json.dumps({"text": text, "label": index % 20}) + "\n")
    return parse({}).replace(
        classifier="skew-aware",  # it measures rounds, and a head's fit comes before them
        data=str(path),
        max_eval_rows=64,
        output_dir=tempfile.mkdtemp(dir=folder),
    )


def _prepared(config):
    started = time.perf_counter()
    prepare(config)
    return peak_megabytes(), time.perf_counter() - started


def rows(folder):
    small, large = (in_new_process(_prepared, config_with_rows(folder, n)) for n in (10**5, 10**6))
    print(
        f"100,000 rows: {small[0]:.0f} MB, {small[1]:.0f} s; 1,000,000: {large[0]:.0f} MB, "
        f"{large[1]:.0f} s"
    )
    print(f"{(large[0] - small[0]) * 1e6 / 900_000:.0f} bytes a row")


def _watched_run(config):
    """For each round: the time, the seconds that clients worked, memory, and the folder's size."""
    samples, working, record, train = [], [0.0], Recorder.record, Client.answer

    def timed_train(self, request):
        started = time.perf_counter()
        reply = train(self, request)
        working[0] += time.perf_counter() - started
        return reply

    def watched_record(self, *arguments):
        record(self, *arguments)
        files = [
            path
            for path in Path(config.output.output_dir).rglob("*")
            if path.name != "metrics.jsonl"
        ]
        size = sum(path.stat().st_size for path in files)
        samples.append(
            (
                time.perf_counter(),
                working[0],
                psutil.Process().memory_info().rss / 1e6,
                size,
                peak_megabytes(),
            )
        )

    Recorder.record, Client.answer = watched_record, timed_train
    run_in_process(config, report=False)
    return np.array(samples)


def rounds(folder):
    config = config_with_rows(folder, 2000)
    config = config.replace(
        num_server_rounds=200, fraction_train=0.2, max_local_examples=4, max_eval_rows=8
    )
    samples = in_new_process(_watched_run, config)[[20, 100, 200]]
    print(
        f"rounds 20, 100, 200: memory {samples[:, 2].round()} MB; folder without metrics "
        f"{samples[:, 3]} bytes"
    )


def clients(folder):
    for per_round in (25, 100):
        config = config_with_rows(folder, 52_000).replace(
            num_clients=1000, fraction_train=per_round / 1000
        )
        first, last = in_new_process(
            _watched_run, config.replace(num_server_rounds=1, eval_every=0)
        )
        whole, working = (last - first)[:2]
        print(
            f"{per_round} of 1,000 clients: a round takes {whole:.1f} s, "
            f"{1 - working / whole:.1%} of it "
            f"outside the clients' training; peak memory {last[4]:.0f} MB"
        )


def _aggregate_llama_8b():
    shapes = [(4096, 4096)] * 2 + [(1024, 4096)] * 2 + [(14336, 4096)] * 2 + [(4096, 14336)]

    def arrays():
        adapter = {}
        for layer, (d_out, d_in) in enumerate(shapes * 32):
            adapter[f"{layer}.lora_A.weight"], adapter[f"{layer}.lora_B.weight"] = (
                torch.randn(8, d_in),
                torch.randn(d_out, 8),
            )
        return adapter

    method, start = SubspaceReg(), arrays()
    requests = steps.ask(method, start, 1, list(range(10)), {})
    replies = {client: Reply(arrays(), {"num-examples": 1}) for client in requests}
    before, started = psutil.Process().memory_info().rss / 1e6, time.perf_counter()
    updates, dropped = screen(requests, replies, max_ratio=10)
    steps.combine(method, start, {}, requests, updates, by_rows=True, lora_alpha=16)
    assert not dropped
    return peak_megabytes() - before, time.perf_counter() - started


def llama_8b(folder):
    extra, taken = in_new_process(_aggregate_llama_8b)
    print(f"Llama-8B's shapes, 10 clients: {extra:.0f} MB beyond the replies, {taken:.1f} s")


if __name__ == "__main__":
    measures = {"rows": rows, "rounds": rounds, "clients": clients, "llama-8b": llama_8b}
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["SUBSPACE_FL_CACHE"] = f"{scratch}/cache"
        for name in sys.argv[1:] or measures:
            measures[name](Path(scratch))
