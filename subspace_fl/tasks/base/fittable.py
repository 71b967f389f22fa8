"""A task whose output layer can be fitted to features that are found once."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import TYPE_CHECKING, ClassVar

import numpy as np
from torch import Tensor

from subspace_fl.model.forward import Example
from subspace_fl.tasks.base import Task
from subspace_fl.tasks.base.features import output_features

if TYPE_CHECKING:
    from subspace_fl.model.lora import LoraModel


class FittableTask(Task):
    head_decay: ClassVar[float]  # 1 / the prior variance of a standardised weight

    def softened(self, weight: Tensor) -> Tensor:
        """What training starts from, after the first fit has found this weight."""
        return weight

    def features(self, model: "LoraModel", examples: Sequence[Example]) -> Tensor:
        """The rows that the output layer sees."""
        return output_features(model, examples)

    @abstractmethod
    def targets(self, examples: Sequence[Example]) -> np.ndarray:
        """What is right, for each thing that `count` counts."""

    @abstractmethod
    def losses(self, logits: Tensor, targets: Tensor) -> Tensor:
        """One for each target, from the output layer's `logits`."""
