"""Carrying out jobs side by side."""

import multiprocessing
import os
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path
from queue import SimpleQueue

import torch

from subspace_fl.common.console import log
from subspace_fl.compare.jobs import Job, carry_out
from subspace_fl.model.lora import ModelSlot
from subspace_fl.report.comparison import (
    RANKED,
    VALIDATED,
    read_curve,
)


class Pool:
    """Workers that each keep their model loaded and their own GPU. One worker is this process."""

    def __init__(self, workers: int, total: int) -> None:
        """`total` is how many jobs it will be given."""
        self._workers, self._slot = workers, ModelSlot()
        self._done, self._total = 0, total
        self._idle: SimpleQueue[int] = SimpleQueue()
        self._processes: dict[int, ProcessPoolExecutor] = {}
        for worker in range(workers):
            self._idle.put(worker)

    def __enter__(self) -> "Pool":
        return self

    def __exit__(self, *_: object) -> None:
        for process in self._processes.values():
            process.shutdown(cancel_futures=True)

    def run(self, jobs: Sequence[Job], folder: Path) -> dict[str, str]:
        failures = {}
        with ThreadPoolExecutor(self._workers) as threads:
            if self._workers == 1:
                errors: Iterator[str] = (carry_out(job, folder, self._slot) for job in jobs)
            else:
                errors = threads.map(lambda job: self._in_worker(job, folder), jobs)
            for job, error in zip(jobs, errors, strict=True):
                self._done += 1
                if error:
                    failures[job.folder] = error
                    result = f"FAILED: {error}"
                else:
                    last = read_curve(folder / job.folder)[-1]
                    shown = [key for key in (*RANKED, *VALIDATED) if key in last]
                    result = "  ".join(f"{key} {last[key]:.4f}" for key in shown)
                log.info("[%d/%d] %s  %s", self._done, self._total, job.folder, result)
        return failures

    def _in_worker(self, job: Job, folder: Path) -> str:
        worker, gpus = self._idle.get(), torch.cuda.device_count()
        if worker not in self._processes:
            threads = max(1, torch.get_num_threads() // self._workers)
            spawn = multiprocessing.get_context("spawn")
            self._processes[worker] = ProcessPoolExecutor(1, spawn, _start_worker, (threads,))
        try:
            device = f"cuda:{worker % gpus}" if gpus else ""
            return self._processes[worker].submit(carry_out, job, folder, None, device).result()
        except BrokenExecutor:
            del self._processes[worker]
            return "its process died, perhaps killed for lack of memory"
        finally:
            self._idle.put(worker)


def _start_worker(threads: int) -> None:
    def end_with_parent() -> None:
        # An orphan would hold its run's folder against the command that resumes it.
        multiprocessing.parent_process().join()  # type: ignore[union-attr]
        os._exit(1)

    torch.set_num_threads(threads)
    threading.Thread(target=end_with_parent, daemon=True).start()
