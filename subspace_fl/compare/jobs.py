"""One result of a comparison: the runs that make it up, and carrying them out."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from subspace_fl.common import files
from subspace_fl.common.console import log, quiet
from subspace_fl.common.errors import UserError
from subspace_fl.compare.plan import Contender, slug, with_keys
from subspace_fl.compare.yardsticks import personal_runs, runs_for
from subspace_fl.config.formats import FORMAT, History
from subspace_fl.config.run_config import Config
from subspace_fl.model.lora import ModelSlot
from subspace_fl.report.comparison import (
    MANIFEST,
    describe,
    run_folders,
)
from subspace_fl.runs.folder import RunFolder
from subspace_fl.server import warm_start
from subspace_fl.server_app import run_in_process

_WORKERS_SLOT = ModelSlot()  # used only in a worker process, which serves one comparison


@dataclass(frozen=True)
class Job:
    contender: Contender
    candidate: dict[str, Any]
    seed: int
    adapts: Contender | None = None  # of `personal`, whose candidate is that one's

    @property
    def folder(self) -> str:
        tuned = f"+{slug(describe(self.candidate))}" if self.candidate else ""
        return f"{slug(self.contender.label)}/seed-{self.seed}{tuned}"

    def config(self) -> Config:
        return with_keys(self.contender.config, {"seed": self.seed, **self.candidate})

    def runs(self, folder: Path, history: History) -> dict[str, Config]:
        if self.adapts:
            shared = Job(self.adapts, self.candidate, self.seed).folder
            return personal_runs(RunFolder(folder / shared), self.contender.own)
        config, yardstick = self.config(), self.contender.yardstick
        began_private = any(run.about.get("plan") for run in run_folders(folder / self.folder))
        if yardstick == "local-only" and config.privacy.is_on and not began_private:
            config = config.replace(epsilon="none")  # a site that sends nothing needs no noise
        return runs_for(yardstick, config, history)


def carry_out(job: Job, folder: Path, slot: ModelSlot | None = None, device: str = "") -> str:
    """Run a job, or what is left of it. Returns why it failed, or nothing."""
    try:
        with quiet():
            history = history_for((job.adapts or job.contender).config, folder)
            for part, config in job.runs(folder, history).items():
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


def stored_format(folder: Path) -> int:
    """A comparison's runs all have its first run's format, so that they hold out the same rows."""
    manifest = folder / MANIFEST
    return files.read_json(manifest).get("run-format", 2) if manifest.exists() else FORMAT


def history_for(config: Config, folder: Path) -> History:
    older = History(stored_format(folder))
    return older if older.legacy else warm_start.history(config.lora.init_adapter)
