"""A client's local training. Needs only PyTorch, Transformers and PEFT."""

from subspace_fl.objective import Objective
from subspace_fl.training.penalty import Penalty

__all__ = ["Objective", "Penalty"]
