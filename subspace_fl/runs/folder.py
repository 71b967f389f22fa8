"""A run's folder. docs/runs.md describes the format."""

import io
import json
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cached_property
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from filelock import FileLock, Timeout
from safetensors import safe_open

from subspace_fl import __version__
from subspace_fl.config import Config, parse, read_toml, split_assignment
from subspace_fl.errors import UserError
from subspace_fl.runs import files
from subspace_fl.runs.formats import FORMAT, History, migrate

if TYPE_CHECKING:
    from subspace_fl.adapter import Adapter
    from subspace_fl.data.federated import FederatedData

ADAPTER_WEIGHTS = "adapter_model.safetensors"
LIBRARIES = ("flwr", "torch", "transformers", "peft")
# These do not alter the experiment, or are compared by content instead of by name.
FREE_ON_RESUME = {
    *("num-server-rounds", "output-dir", "resume", "trackers", "eval-every"),
    *("device", "max-tokens-per-pass", "gradient-checkpointing", "fast-path"),
    *("min-nodes", "min-replies", "round-timeout", "max-failed-rounds"),
    *("model", "data", "eval-data", "init-adapter"),
}


@dataclass(frozen=True)
class State:
    """All that a run needs to go on after a round."""

    round: int
    adapter: "Adapter"
    metrics: dict[str, Any]  # of the round's training; its evaluation follows
    geometry: dict[str, Any] = field(default_factory=dict)
    seconds: float = 0.0
    carried: dict[str, "Adapter"] = field(default_factory=dict)  # see `momentum.advance`

    @property
    def start(self) -> "Adapter":
        """What the next round's clients train from."""
        return self.carried.get("start", self.adapter)


@dataclass(frozen=True)
class Inputs:
    """What a run is made from, by content, so that each part may move."""

    data: "FederatedData | None"  # None in a deployment
    base: bytes  # the base model's fingerprint
    digests: dict[str, str | None]


class RunFolder:
    def __init__(self, path: Path, new_format: int = FORMAT) -> None:
        self.path, self._new_format = path.absolute(), new_format
        self.adapter_path = self.path / "adapter"
        self.weights_path = self.adapter_path / ADAPTER_WEIGHTS
        self.config_path = self.path / "config.toml"
        self.metrics_path = self.path / "metrics.jsonl"
        self.checkpoint_path = self.path / "checkpoint.safetensors"
        self.about_path = self.path / "run.json"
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
    def claim(cls, config: Config, new_format: int = FORMAT) -> Iterator["RunFolder"]:
        """The config's folder, held against other runs for as long as the context lasts."""
        folder = cls(Path(config.output_dir), new_format)
        is_new = not folder.path.exists()
        try:
            folder._refuse_overwriting(config)
            folder.path.mkdir(parents=True, exist_ok=True)
            with FileLock(folder.path / ".lock", blocking=False):
                folder._refuse_overwriting(config)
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
        if about["format"] < 3:  # these noted what a resumed run had changed in config.toml alone
            about["config"] |= {k: v for k, v in self.editable().items() if k in FREE_ON_RESUME}
        return about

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
        return any(row["round"] >= self.config().num_server_rounds for row in self.metrics())

    def check_unchanged(self, config: Config, inputs: Inputs) -> None:
        """Refuse to resume with anything that alters the experiment."""
        if not self.started:
            return
        from subspace_fl.training.fingerprint import match

        before, now = self.config().as_dict(), config.as_dict()
        changes = [
            f"{key} was {before[key]!r} and is now {now[key]!r}"
            for key in now
            if now[key] != before[key]
            and (
                key not in FREE_ON_RESUME
                or (key == "init-adapter" and "" in (now[key], before[key]))
            )
        ]
        recorded = self.about["digests"]
        for key, digest in inputs.digests.items():
            # An older run did not record them all, and a starting adapter may be gone.
            is_data = key in ("data", "eval-data")
            if digest != recorded.get(key) and (is_data or (digest and key in recorded)):
                changes.append(f"the content of {key} has changed")
        if not match(inputs.base, bytes.fromhex(self.about["base-model"])):
            changes.append(f"model {config.model} is not the one that the run began with")
        if config.num_server_rounds < (done := self.progress().get("round", 0)):
            changes.append(f"num-server-rounds is below the {done} rounds that are done")
        if not changes and inputs.data and not _is_split_as(inputs.data, self.about):
            changes.append(
                "its data now gives other rows than it began with. Go on with init-adapter instead"
            )
        if changes:
            raise UserError(f"Cannot resume {self.path}: {'; '.join(changes)}.")

    def begin(self, config: Config, inputs: Inputs, first_round: int) -> None:
        """Describe the run, and forget the metrics from `first_round` on, which come again."""
        repeatable, data = config.replace(output_dir="", resume=False), inputs.data
        if self.started:
            about = self.about
        else:
            about = {
                "format": self.format,
                "id": self.run_id,
                "versions": {"subspace-fl": __version__}
                | {name: version(name) for name in LIBRARIES},
                "digests": {key: digest for key, digest in inputs.digests.items() if digest},
                "base-model": inputs.base.hex(),
                "evaluation-rows": len(data.evaluation) if data else None,
                "client-count": len(data.client_sizes()) if data else None,
                "split": data and _split(data),
            }
        about["config"] = repeatable.as_dict()
        files.write_json(self.about_path, about)
        files.write_whole(self.config_path, repeatable.to_toml())
        if data and not self.trained_rows_path.exists():
            np.save(content := io.BytesIO(), np.union1d(data.inherited, data.training.hashes))
            files.write_whole(self.trained_rows_path, content.getvalue())
        kept = (row for row in self.metrics() if row["round"] < first_round)
        files.write_whole(self.metrics_path, "".join(json.dumps(row) + "\n" for row in kept))

    def write_checkpoint(self, state: State) -> None:
        from safetensors.torch import save

        rest = dict(vars(state))
        tensors = dict(rest.pop("adapter"))
        for kind, adapter in rest.pop("carried").items():
            # A frozen tensor is in every adapter, and safetensors refuses shared memory.
            tensors |= {f"{kind}/{name}": tensor.clone() for name, tensor in adapter.items()}
        metadata = {"state": json.dumps(rest), "order": json.dumps(list(tensors))}
        files.write_whole(self.checkpoint_path, save(tensors, metadata))

    def read_checkpoint(self) -> State | None:
        if not self.checkpoint_path.exists():
            return None
        tensors = files.read_tensors(self.checkpoint_path)
        adapters: dict[str, Adapter] = {}
        for key in self._metadata("order"):
            kind, _, name = key.rpartition("/")
            adapters.setdefault(kind, {})[name] = tensors[key]
        return State(adapter=adapters.pop(""), carried=adapters, **self.progress())

    def progress(self) -> dict[str, Any]:
        """The checkpoint without its tensors; empty if there is none yet."""
        return self._metadata("state") if self.checkpoint_path.exists() else {}

    def _metadata(self, key: str) -> Any:
        with files.reading(self.checkpoint_path), safe_open(self.checkpoint_path, "numpy") as file:
            return json.loads(file.metadata()[key])

    def _refuse_overwriting(self, config: Config) -> None:
        if self.started and not config.resume:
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
    folder = RunFolder(Path(config.output_dir))
    if not (config.resume and folder.started):
        return config
    return parse(folder.config().as_dict() | folder.editable() | config.given())


def read_config(file: Path) -> dict[str, Any]:
    """A config file's keys. A run's own config.toml means what it meant in that run's format."""
    folder = RunFolder(file.parent)
    is_a_runs = folder.started and file.name == folder.config_path.name
    return migrate(read_toml(file), folder.format if is_a_runs else FORMAT)


def load_config(file: Path | None, assignments: Iterable[str] = ()) -> Config:
    """The config in a TOML file, with KEY=VALUE assignments on top."""
    return parse((read_config(file) if file else {}) | dict(map(split_assignment, assignments)))


def _is_split_as(data: "FederatedData", about: dict[str, Any]) -> bool:
    same_counts = _split(data)["counts"] == about["split"]["counts"]
    return same_counts and len(data.evaluation) == about["evaluation-rows"]


def _split(data: "FederatedData") -> dict[str, Any]:
    groups, counts = data.label_mix()
    counts = counts[list(data.client_names)]
    return {
        "clients": list(data.client_names.values()),
        "groups": groups,
        "counts": [
            [int(i), int(j), int(counts[i, j])] for i, j in zip(*counts.nonzero(), strict=True)
        ],
    }
