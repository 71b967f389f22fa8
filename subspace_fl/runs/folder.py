"""A run's folder. docs/runs.md describes the format."""

import json
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cached_property
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, Any

from filelock import FileLock, Timeout

from subspace_fl import __version__
from subspace_fl.config import Config, parse, read_toml
from subspace_fl.errors import UserError
from subspace_fl.runs import files

if TYPE_CHECKING:
    from subspace_fl.adapter import Adapter
    from subspace_fl.data.federated import FederatedData

FORMAT_VERSION = 2
ADAPTER_WEIGHTS = "adapter_model.safetensors"
LIBRARIES = ("flwr", "torch", "transformers", "peft")
# These do not alter the experiment, or are compared by content instead of by name.
FREE_ON_RESUME = {
    *("num-server-rounds", "output-dir", "resume", "trackers", "eval-every"),
    *("device", "max-tokens-per-pass", "gradient-checkpointing", "fast-path"),
    *("min-nodes", "round-timeout", "max-failed-rounds"),
    *("model", "data", "eval-data"),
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


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path.absolute()
        self.adapter_path = self.path / "adapter"
        self.weights_path = self.adapter_path / ADAPTER_WEIGHTS
        self.config_path = self.path / "config.toml"
        self.metrics_path = self.path / "metrics.jsonl"
        self.checkpoint_path = self.path / "checkpoint.safetensors"
        self.about_path = self.path / "run.json"

    @classmethod
    def open(cls, path: Path) -> "RunFolder":
        """An existing run, to read."""
        folder = cls(path)
        if not folder.started:
            raise UserError(f"{folder.path} is not a run's folder: it has no run.json.")
        return folder

    @classmethod
    @contextmanager
    def claim(cls, config: Config) -> Iterator["RunFolder"]:
        """The config's folder, held against other runs for as long as the context lasts."""
        folder = cls(Path(config.output_dir))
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
        about = files.read_json(self.about_path)
        if about["format"] > FORMAT_VERSION:
            raise UserError(
                f"{self.path} has format {about['format']}; upgrade subspace-fl to open it."
            )
        return about

    @cached_property
    def run_id(self) -> str:
        return self.about["id"] if self.started else uuid.uuid4().hex

    def config(self) -> Config:
        return parse(
            self.about["config"]
            | (read_toml(self.config_path) if self.config_path.exists() else {})
        )

    def metrics(self) -> list[dict[str, Any]]:
        return files.read_lines(self.metrics_path)

    def finished(self) -> bool:
        return len(self.metrics()) > self.config().num_server_rounds

    def check_unchanged(self, config: Config, data: "FederatedData | None", base: bytes) -> None:
        """Refuse to resume with anything that alters the experiment."""
        if not self.started:
            return
        from subspace_fl.training.fingerprint import match

        before, now = parse(self.about["config"]).as_dict(), config.as_dict()
        changes = [
            f"{key} was {before[key]!r} and is now {now[key]!r}"
            for key in now
            if key not in FREE_ON_RESUME and now[key] != before[key]
        ]
        digests = _digests(data)
        for key in sorted(digests.keys() | self.about["digests"].keys()):
            if digests.get(key) != self.about["digests"].get(key):
                changes.append(f"the content of {key} has changed")
        if not match(base, bytes.fromhex(self.about["base-model"])):
            changes.append(f"model {config.model} is not the one that the run began with")
        if config.num_server_rounds < (done := self.progress().get("round", 0)):
            changes.append(f"num-server-rounds is below the {done} rounds that are done")
        if changes:
            raise UserError(f"Cannot resume {self.path}: {'; '.join(changes)}.")

    def begin(
        self, config: Config, data: "FederatedData | None", base: bytes, first_round: int
    ) -> None:
        """Describe the run, and forget the metrics from `first_round` on, which come again."""
        repeatable = config.replace(output_dir="", resume=False)
        if not self.started:
            about = {
                "format": FORMAT_VERSION,
                "id": self.run_id,
                "versions": {"subspace-fl": __version__}
                | {name: version(name) for name in LIBRARIES},
                "config": repeatable.as_dict(),
                "digests": _digests(data),
                "base-model": base.hex(),
                "evaluation-rows": len(data.evaluation) if data else None,
                "client-count": len(data.client_sizes()) if data else None,
                "split": data and _split(data),
            }
            files.write_json(self.about_path, about)
        files.write_whole(self.config_path, repeatable.to_toml())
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
        from safetensors.torch import load

        if not self.checkpoint_path.exists():
            return None
        tensors = load(self.checkpoint_path.read_bytes())
        adapters: dict[str, Adapter] = {}
        for key in self._metadata("order"):
            kind, _, name = key.rpartition("/")
            adapters.setdefault(kind, {})[name] = tensors[key]
        return State(adapter=adapters.pop(""), carried=adapters, **self.progress())

    def progress(self) -> dict[str, Any]:
        """The checkpoint without its tensors; empty if there is none yet."""
        return self._metadata("state") if self.checkpoint_path.exists() else {}

    def _metadata(self, key: str) -> Any:
        from safetensors import safe_open

        with safe_open(self.checkpoint_path, "numpy") as file:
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
    resuming = config.resume and folder.started
    return parse(folder.config().as_dict() | config.given()) if resuming else config


def _digests(data: "FederatedData | None") -> dict[str, str]:
    return {key: store.digest for key, store in data.stores.items()} if data else {}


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
