"""Carrying out a plan: tune on the first seed, then run every seed with the winners."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from operator import itemgetter
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock, Timeout

from subspace_fl import experiment
from subspace_fl.common import files
from subspace_fl.common.console import log
from subspace_fl.common.errors import UserError
from subspace_fl.compare.jobs import Job, history_for, stored_format
from subspace_fl.compare.plan import Plan
from subspace_fl.compare.pool import Pool
from subspace_fl.experiment import summary
from subspace_fl.report import layout, sites, table, write_report
from subspace_fl.report.comparison import (
    MANIFEST,
    Comparison,
    read_curve,
    validation_rank,
)
from subspace_fl.server import warm_start


def run_comparison(plan: Plan, folder: Path, workers: int = 0) -> None:
    folder = folder.absolute()
    if not (folder / MANIFEST).exists() and any(p.name[0] != "." for p in folder.glob("*")):
        raise UserError(
            f"{folder} is not empty and holds no comparison. Choose another --output-dir."
        )
    log.info("%-10s %s", "folder", folder)
    given = plan.contenders[0].config.replace(seed=plan.seeds[0])
    first, history = warm_start.adopt_settings(given), history_for(given, folder)
    recipe, data = experiment.prepare(first, history, add_classes=not given.reading.labels)
    summary.log_data(recipe, data)
    summary.log_clients(recipe, data)
    folder.mkdir(parents=True, exist_ok=True)
    try:
        with FileLock(folder / ".lock", blocking=False):
            failures = _run_jobs(plan, folder, workers or max(1, torch.cuda.device_count()))
    except Timeout:
        raise UserError(f"Another comparison is using {folder}.") from None
    _print_tables(Comparison(folder))
    log.info("\n%-10s %s", "report", write_report(folder))
    if failures:
        raise UserError(f"{len(failures)} runs failed; the same command tries them again.")


def _print_tables(comparison: Comparison) -> None:
    print(f"\n{layout.aligned(table.cells(comparison))}")
    for varied, gains in comparison.gains().items():
        if any(len(gain.own) > 1 for gain in gains.values()):
            print(f"\nEach site, with {comparison.featured} {varied}".rstrip())
            print(sites.as_text(gains))


def _run_jobs(plan: Plan, folder: Path, workers: int) -> dict[str, str]:
    failures: dict[str, str] = {}
    run_format = stored_format(folder)
    trials = {
        contender.label: [Job(contender, values, plan.seeds[0]) for values in contender.candidates]
        for contender in plan.contenders
        if contender.yardstick != "personal"
    }

    def write_manifest(winners: Sequence[Job]) -> None:
        rows = [
            {
                "name": job.contender.name,
                "yardstick": job.contender.yardstick,
                "varied": job.contender.varied,
                "tuned": job.candidate,
                "runs": {
                    seed: Job(job.contender, job.candidate, seed).folder for seed in plan.seeds
                },
            }
            for job in winners
        ]
        about: dict[str, Any] = {
            "baseline": plan.baseline,
            "candidates": plan.candidates,
            "failures": failures,
        }
        about |= {"run-format": run_format, "columns": plan.columns}
        files.write_json(folder / MANIFEST, {"format": 1, **about, "rows": rows})

    def best(jobs: Sequence[Job]) -> Job:
        done = [job for job in jobs if job.folder not in failures]
        if len(done) < 2:
            return (done or jobs)[0]
        return max(done, key=lambda job: validation_rank(read_curve(folder / job.folder)[-1]))

    def chosen(choose: Callable[[Sequence[Job]], Job]) -> list[Job]:
        """A job for each row, at the first seed."""
        jobs = []
        for contender in plan.contenders:
            adapts = plan.adapted_by(contender) if contender.yardstick == "personal" else None
            job = choose(trials[(adapts or contender).label])
            jobs.append(replace(job, contender=contender, adapts=adapts))
        return jobs

    write_manifest(chosen(itemgetter(0)))
    first = [job for jobs in trials.values() for job in jobs]
    total = len(first) + len(plan.contenders) * len(plan.seeds) - len(trials)
    with Pool(workers, total) as pool:
        failures |= pool.run(first, folder)
        write_manifest(winners := chosen(best))
        jobs = [replace(job, seed=seed) for seed in plan.seeds for job in winners]
        failures |= pool.run([j for j in jobs[len(winners) :] if not j.adapts], folder)
        failures |= pool.run([job for job in jobs if job.adapts], folder)
    write_manifest(winners)
    return failures
