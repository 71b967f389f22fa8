"""What a server asks of a client. Clients know methods only in these terms."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields
from typing import Any, Literal, Self


@dataclass(frozen=True)
class Objective:
    """Which factors train, and the penalty added to the task's loss. Averaged over LoRA layers:

    mu/2·‖ΔW − ΔW_g‖² + a_pull/2·‖A − A_g‖² + b_pull/2·‖B − B_g‖² + decay/2·(‖A‖² + ‖B‖²)

    A `mu_share` takes the place of `mu`: at each step, μ is whatever makes its term's gradient
    that share of the task's gradient, in norm.
    """

    trained_factors: Literal["a", "b", "ab"] = "ab"
    mu: float = 0.0
    a_pull: float = 0.0
    b_pull: float = 0.0
    decay: float = 0.0
    mu_share: float = 0.0

    def to_config(self) -> dict[str, Any]:
        return {name.replace("_", "-"): value for name, value in asdict(self).items()}

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> Self:
        """Read the objective from a train message's `config` record."""
        return cls(**{field.name: config[field.name.replace("_", "-")] for field in fields(cls)})
