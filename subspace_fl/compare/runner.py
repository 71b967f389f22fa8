"""Carrying out a plan: tune on the first seed, then run every seed with the winners."""

import logging
import multiprocessing
import os
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from queue import SimpleQueue
from typing import Any

import torch
from filelock import FileLock, Timeout

from subspace_fl import experiment
from subspace_fl.common import files
from subspace_fl.common.console import log
from subspace_fl.common.errors import UserError
from subspace_fl.compare.plan import Contender, Plan, slug, with_keys
from subspace_fl.compare.yardsticks import runs_for
from subspace_fl.config.formats import FORMAT, History
from subspace_fl.config.run_config import Config
from subspace_fl.experiment import summary
from subspace_fl.model.lora import ModelSlot
from subspace_fl.report import table, write_report
from subspace_fl.report.comparison import (
    MANIFEST,
    Comparison,
    describe,
    read_curve,
    validation_rank,
)
from subspace_fl.server import warm_start
from subspace_fl.server_app import run_in_process

_WORKERS_SLOT = ModelSlot()  # used only in a worker process, which serves one comparison


@dataclass(frozen=True)
class Job:
    contender: Contender
    candidate: dict[str, Any]
    seed: int

    @property
    def folder(self) -> str:
        tuned = f"+{slug(describe(self.candidate))}" if self.candidate else ""
        return f"{slug(self.contender.label)}/seed-{self.seed}{tuned}"

    def config(self) -> Config:
        return with_keys(self.contender.config, {"seed": self.seed, **self.candidate})


def run_comparison(plan: Plan, folder: Path, workers: int = 0) -> None:
    folder = folder.absolute()
    if not (folder / MANIFEST).exists() and any(p.name[0] != "." for p in folder.glob("*")):
        raise UserError(
            f"{folder} is not empty and holds no comparison. Choose another --output-dir."
        )
    log.info("%-10s %s", "folder", folder)
    first = warm_start.adopt_settings(plan.contenders[0].config.replace(seed=plan.seeds[0]))
    recipe, data = experiment.prepare(first, _history(first, folder))
    summary.log_data(recipe, data)
    summary.log_clients(recipe, data)
    folder.mkdir(parents=True, exist_ok=True)
    try:
        with FileLock(folder / ".lock", blocking=False):
            failures = _run_jobs(plan, folder, workers or max(1, torch.cuda.device_count()))
    except Timeout:
        raise UserError(f"Another comparison is using {folder}.") from None
    print("\n" + table.as_text(Comparison(folder)))
    log.info("\n%-10s %s", "report", write_report(folder))
    if failures:
        raise UserError(f"{len(failures)} runs failed; the same command tries them again.")


def _run_jobs(plan: Plan, folder: Path, workers: int) -> dict[str, str]:
    failures: dict[str, str] = {}
    run_format = _run_format(folder)
    trials = [
        [Job(contender, values, plan.seeds[0]) for values in contender.candidates]
        for contender in plan.contenders
    ]

    def write_manifest(winners: Sequence[Job]) -> None:
        rows = [
            {
                "name": job.contender.name,
                "varied": job.contender.varied,
                "tuned": job.candidate,
                "runs": {
                    seed: Job(job.contender, job.candidate, seed).folder for seed in plan.seeds
                },
            }
            for job in winners
        ]
        about = {"baseline": plan.baseline, "candidates": plan.candidates, "failures": failures}
        files.write_json(
            folder / MANIFEST, {"format": 1, "run-format": run_format, **about, "rows": rows}
        )

    def best(jobs: Sequence[Job]) -> Job:
        done = [job for job in jobs if job.folder not in failures]
        if len(done) < 2:
            return (done or jobs)[0]
        return max(done, key=lambda job: validation_rank(read_curve(folder / job.folder)[-1]))

    winners = [jobs[0] for jobs in trials]
    write_manifest(winners)
    with _Pool(workers) as pool:
        failures |= pool.run([job for jobs in trials for job in jobs], folder)
        winners = [best(jobs) for jobs in trials]
        write_manifest(winners)
        rest = [
            Job(job.contender, job.candidate, seed) for seed in plan.seeds[1:] for job in winners
        ]
        failures |= pool.run(rest, folder)
    write_manifest(winners)
    return failures


def _carry_out(job: Job, folder: Path, slot: ModelSlot | None = None, device: str = "") -> str:
    """Run a job, or what is left of it. Returns why it failed, or nothing."""
    try:
        with _quiet():
            history = _history(job.config(), folder)
            for part, config in runs_for(job.contender.yardstick, job.config(), history).items():
                config = config.replace(output_dir=str(folder / job.folder / part), resume=True)
                if device and config.machine.device == "auto":
                    config = config.replace(device=device)
                run_in_process(
                    config, report=False, slot=slot or _WORKERS_SLOT, new_format=history.format
                )
    except Exception as error:
        log.debug("The run failed.", exc_info=True)
        return str(error) if isinstance(error, UserError) else repr(error)
    return ""


def _run_format(folder: Path) -> int:
    """A comparison's runs all have its first run's format, so that they hold out the same rows."""
    manifest = folder / MANIFEST
    return files.read_json(manifest).get("run-format", 2) if manifest.exists() else FORMAT


def _history(config: Config, folder: Path) -> History:
    older = History(_run_format(folder))
    return older if older.legacy else warm_start.history(config.lora.init_adapter)


@contextmanager
def _quiet() -> Iterator[None]:
    level = log.level
    log.setLevel(logging.ERROR)
    try:
        yield
    finally:
        log.setLevel(level)


class _Pool:
    """Workers that each keep their model loaded and their own GPU. One worker is this process."""

    def __init__(self, workers: int) -> None:
        self._workers, self._slot = workers, ModelSlot()
        self._idle: SimpleQueue[int] = SimpleQueue()
        self._processes: dict[int, ProcessPoolExecutor] = {}
        for worker in range(workers):
            self._idle.put(worker)

    def __enter__(self) -> "_Pool":
        return self

    def __exit__(self, *_: object) -> None:
        for process in self._processes.values():
            process.shutdown(cancel_futures=True)

    def run(self, jobs: Sequence[Job], folder: Path) -> dict[str, str]:
        failures = {}
        with ThreadPoolExecutor(self._workers) as threads:
            if self._workers == 1:
                errors: Iterator[str] = (_carry_out(job, folder, self._slot) for job in jobs)
            else:
                errors = threads.map(lambda job: self._in_worker(job, folder), jobs)
            for number, (job, error) in enumerate(zip(jobs, errors, strict=True), 1):
                if error:
                    failures[job.folder] = error
                    result = f"FAILED: {error}"
                else:
                    last = read_curve(folder / job.folder)[-1]
                    shown = [
                        key
                        for key in ("loss", "accuracy", "validation_loss", "validation_accuracy")
                        if key in last
                    ]
                    result = "  ".join(f"{key} {last[key]:.4f}" for key in shown)
                log.info("[%d/%d] %s  %s", number, len(jobs), job.folder, result)
        return failures

    def _in_worker(self, job: Job, folder: Path) -> str:
        worker, gpus = self._idle.get(), torch.cuda.device_count()
        if worker not in self._processes:
            threads = max(1, torch.get_num_threads() // self._workers)
            spawn = multiprocessing.get_context("spawn")
            self._processes[worker] = ProcessPoolExecutor(1, spawn, _start_worker, (threads,))
        try:
            device = f"cuda:{worker % gpus}" if gpus else ""
            return self._processes[worker].submit(_carry_out, job, folder, None, device).result()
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
