"""The formats of a run's folder, and all that an older one needs in order to mean what it meant."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

FORMAT = 6
# For each older format, the keys that its configs lack, with the values that its runs had.
ADDED_AFTER: dict[int, dict[str, Any]] = {
    1: {
        "mu-share": 0,
        "adam-beta1": 0.9,
        "classifier": "plain",
        "model-dropout": True,
        "sampling": "random",
        "server-momentum": 0,
        "averaging": 0,
    },
    2: {"encoding": "utf-8", "strategy-options": "", "secure-sum": "auto"},
    3: {
        "pooling": "model",
        "epsilon": "auto",
        "delta": 1e-6,
        "privacy-unit-column": "",
        "private-steps": 1,
        "sample-rate": "auto",
    },
    4: {
        "max-new-tokens": 0,
        "answer-pattern": "",
        "rejected-column": "",
        "label-range": "",
        "dpo-beta": 0.1,
    },
    5: {},
}


def migrate(config: Mapping[str, Any], format: int) -> dict[str, Any]:
    """A stored config with today's keys."""
    added = {k: v for older in range(format, FORMAT) for k, v in ADDED_AFTER[older].items()}
    return added | dict(config)


@dataclass(frozen=True)
class History:
    """What earlier training settles for a run."""

    format: int = FORMAT
    # The input hashes of rows that the adapter has trained on, which cannot be scored.
    trained_rows: np.ndarray = field(default_factory=lambda: np.zeros(0, np.uint64))

    @property
    def legacy(self) -> bool:
        """Formats 1 and 2 hold out rows by the seed, group them by a label's spelling, know a data
        set by its fingerprint, give a causal classifier a pair without a separator, and put LoRA
        on every linear layer."""
        return self.format < 3

    @property
    def fits_heads(self) -> bool:
        """Before format 6, "auto" stood for no fit, and for mean pooling only in a private run."""
        return self.format >= 6
