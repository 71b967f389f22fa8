"""A classifier whose clients each see only some of the classes. docs/methods.md has the reasons.

Nothing here is sent: a client's reply holds its trained weights, as it does without this.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from torch import Tensor

from subspace_fl.model.forward import Example, Forward
from subspace_fl.model.hardware import to_device


@dataclass(frozen=True)
class Discounted:
    """The model, with less weight in the softmax on classes that the client has hardly any rows of.

    Adding the whole log prior instead would hide real imbalance from the global model.
    """

    forward: Forward
    counts: np.ndarray  # the client's rows of each class

    @cached_property
    def _offsets(self) -> Tensor:
        weights = np.minimum(0.1 + 0.3 * self.counts, 1)
        return to_device(np.log(weights, dtype=np.float32), self.forward.device)

    def head_logits(self, examples: Sequence[Example]) -> Tensor:
        return self.forward.head_logits(examples) + self._offsets

    def marked_log_probs(self, examples: Sequence[Example]) -> Tensor:
        return self.forward.marked_log_probs(examples)
