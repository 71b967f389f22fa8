"""What a server and a client say to each other, as plain values."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from subspace_fl.model.adapter import Adapter
from subspace_fl.objective import Objective


@dataclass(frozen=True)
class Briefing:
    """The run that a request belongs to. Clients keep nothing that it does not give again."""

    run_id: str
    config: Mapping[str, Any]
    format: int  # of the run's folder
    base_model: bytes  # its fingerprint
    code: str  # a digest of the server's


@dataclass(frozen=True)
class Request:
    client: int
    round: int
    train: Adapter | None = None  # the adapter to start from
    objective: Objective = field(default_factory=Objective)
    evaluate: Adapter | None = None


@dataclass(frozen=True)
class Reply:
    trained: Adapter = field(default_factory=dict)  # without the tensors that stayed frozen
    metrics: dict[str, float] = field(default_factory=dict)  # of the training
    sums: dict[str, float] = field(default_factory=dict)  # of the evaluation
    failure: str = ""


NO_REPLY = Reply(failure="no reply in time")
