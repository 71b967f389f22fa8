"""A run's folder. docs/runs.md describes the format."""

import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock, Timeout

from subspace_fl.common import files
from subspace_fl.common.errors import UserError
from subspace_fl.config.formats import FORMAT, History, migrate
from subspace_fl.config.keys import Output, Policy
from subspace_fl.config.run_config import Config, keys_that, parse, read_toml, split_assignment
from subspace_fl.runs.checkpoint import read_progress

ADAPTER_WEIGHTS = "adapter_model.safetensors"


class RunFolder:
    def __init__(self, path: Path, new_format: int = FORMAT) -> None:
        self.path, self._new_format = path.absolute(), new_format
        self.adapter_path = self.path / "adapter"
        self.weights_path = self.adapter_path / ADAPTER_WEIGHTS
        self.config_path = self.path / "config.toml"
        self.metrics_path = self.path / "metrics.jsonl"
        self.checkpoint_path = self.path / "checkpoint.safetensors"
        self.about_path = self.path / "run.json"
        self.reference_path = self.path / "reference.safetensors"
        self.spent_path = self.path / "spent.json"
        self.trained_rows_path = self.path / "trained-rows.npy"

    @classmethod
    def open(cls, path: Path) -> "RunFolder":
        """An existing run, to read."""
        folder = cls(path)
        if not folder.started:
            raise UserError(f"{folder.path} is not a run's folder: it has no run.json.")
        return folder

    @classmethod
    @contextmanager
    def claim(cls, output: Output, new_format: int = FORMAT) -> Iterator["RunFolder"]:
        """The config's folder, held against other runs for as long as the context lasts."""
        folder = cls(Path(output.output_dir), new_format)
        is_new = not folder.path.exists()
        try:
            folder._refuse_overwriting(output.resume)
            folder.path.mkdir(parents=True, exist_ok=True)
            with FileLock(folder.path / ".lock", blocking=False):
                folder._refuse_overwriting(output.resume)
                try:
                    yield folder
                finally:
                    if is_new and not folder.started:
                        with suppress(OSError):
                            (folder.path / ".lock").unlink(missing_ok=True)
                            folder.path.rmdir()
        except Timeout:
            raise UserError(f"Another run is using {folder.path}.") from None
        except OSError as error:
            saved = " The last finished round is intact; resume=true goes on." * folder.started
            raise UserError(f"The run in {folder.path} stopped: {error}.{saved}") from error

    @property
    def started(self) -> bool:
        return self.about_path.exists()

    @cached_property
    def about(self) -> dict[str, Any]:
        """run.json, in today's form but for its format number."""
        about = files.read_json(self.about_path)
        with files.reading(self.about_path):
            if about["format"] > FORMAT:
                raise UserError(
                    f"{self.path} has format {about['format']}; upgrade subspace-fl to open it."
                )
            about["config"] = migrate(about["config"], about["format"])
        if about["format"] < 3 and not about["split"]:
            about.setdefault(
                "protections", ["Before version 0.3, the server saw each node's update."]
            )
        if about["format"] < 4 and not about["split"]:
            about["config"]["epsilon"] = "none"
        if about["format"] < 3:  # these noted what a resumed run had changed in config.toml alone
            free = keys_that(Policy.RESUME)
            about["config"] |= {k: v for k, v in self.editable().items() if k in free}
        return about

    @property
    def is_a_nodes(self) -> bool:
        """Whether it is what a node kept of a deployed run. It has rows, but no digest of them."""
        return bool(self.about["split"]) and not self.about["digests"]

    @property
    def format(self) -> int:
        return self.about["format"] if self.started else self._new_format

    @cached_property
    def run_id(self) -> str:
        return self.about["id"] if self.started else uuid.uuid4().hex

    def config(self) -> Config:
        """The config that the run was trained with, whatever has been done to config.toml."""
        return parse(self.about["config"])

    def editable(self) -> dict[str, Any]:
        return read_toml(self.config_path) if self.config_path.exists() else {}

    def history(self) -> History:
        if not self.trained_rows_path.exists():
            return History(self.format)
        with files.reading(self.trained_rows_path):
            return History(self.format, np.load(self.trained_rows_path))

    def metrics(self) -> list[dict[str, Any]]:
        return files.read_lines(self.metrics_path)

    def finished(self) -> bool:
        done = [row["round"] for row in self.metrics()]
        return bool(done) and max(done) >= self.config().rules.num_server_rounds

    def progress(self) -> dict[str, Any]:
        return read_progress(self.checkpoint_path)

    def _refuse_overwriting(self, resume: bool) -> None:
        if self.started and not resume:
            raise UserError(
                f"{self.path} already holds a run. Choose another output-dir, or set resume=true."
            )
        ours = (".lock", f".{self.about_path.name}{files.DRAFT_SUFFIX}")
        if not self.started and any(entry.name not in ours for entry in self.path.glob("*")):
            raise UserError(
                f"{self.path} is not empty and holds no run. Choose another output-dir."
            )


def inherit(config: Config) -> Config:
    """On resuming, keys that are not given keep the run's values."""
    folder = RunFolder(Path(config.output.output_dir))
    if not (config.output.resume and folder.started):
        return config
    return parse(folder.config().as_dict() | folder.editable() | dict(config.given))


def read_config(file: Path) -> dict[str, Any]:
    """A config file's keys. A run's own config.toml means what it meant in that run's format."""
    folder = RunFolder(file.parent)
    is_a_runs = folder.started and file.name == folder.config_path.name
    return migrate(read_toml(file), folder.format if is_a_runs else FORMAT)


def load_config(file: Path | None, assignments: Iterable[str] = ()) -> Config:
    """The config in a TOML file, with KEY=VALUE assignments on top."""
    return parse((read_config(file) if file else {}) | dict(map(split_assignment, assignments)))
