"""All that a run needs to go on after a round, in one file."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from safetensors import safe_open

from subspace_fl.common import files

if TYPE_CHECKING:  # a report is written without PyTorch
    from subspace_fl.model.adapter import Adapter


@dataclass(frozen=True)
class State:
    round: int
    adapter: "Adapter"
    metrics: dict[str, Any]  # of the round's training; its evaluation follows
    geometry: dict[str, Any] = field(default_factory=dict)
    seconds: float = 0.0
    carried: dict[str, "Adapter"] = field(default_factory=dict)  # for momentum, and the method's

    @property
    def start(self) -> "Adapter":
        """What the next round's clients train from."""
        return self.carried.get("start", self.adapter)


def write_checkpoint(path: Path, state: State) -> None:
    from safetensors.torch import save

    rest = dict(vars(state))
    tensors = dict(rest.pop("adapter"))
    for kind, carried in rest.pop("carried").items():
        # A frozen tensor is in every adapter, and safetensors refuses shared memory.
        tensors |= {
            f"{kind}/{name}": tensor.clone().contiguous() for name, tensor in carried.items()
        }
    files.write_whole(
        path, save(tensors, {"state": json.dumps(rest), "order": json.dumps(list(tensors))})
    )


def read_checkpoint(path: Path) -> State | None:
    if not path.exists():
        return None
    tensors = files.read_tensors(path)
    adapters: dict[str, Adapter] = {}
    for key in _metadata(path, "order"):
        kind, name = key.split("/", 1) if "/" in key else ("", key)
        adapters.setdefault(kind, {})[name] = tensors[key]
    return State(adapter=adapters.pop(""), carried=adapters, **read_progress(path))


def read_progress(path: Path) -> dict[str, Any]:
    """The checkpoint without its tensors; empty if there is none yet."""
    return _metadata(path, "state") if path.exists() else {}


def _metadata(path: Path, key: str) -> Any:
    with files.reading(path), safe_open(path, "numpy") as file:
        return json.loads(file.metadata()[key])
