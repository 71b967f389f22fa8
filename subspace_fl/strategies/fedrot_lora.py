"""FedRot-LoRA (arXiv 2602.23638): turn each client's factors towards the global ones, then average.

(B·R, Rᵀ·A) has the same product for any orthogonal R. R* is the rotation that brings A nearest the
global A in odd rounds, and B nearest the global B in even ones; R = polar((1 − τ)·I + τ·R*).
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from subspace_fl.config.keys import MethodKeys
from subspace_fl.lowrank import Factors, mean_of_factors
from subspace_fl.server.method import Weights
from subspace_fl.strategies.fedavg import FedAvg


@dataclass(kw_only=True)
class FedRotLoRA(FedAvg):
    rotation: float = MethodKeys.rotation  # τ

    def combine(
        self, clients: Sequence[Factors], weights: Weights, previous: Factors, server_round: int
    ) -> Factors:
        identity = torch.eye(previous.rank, dtype=torch.float64)
        turned = []
        for b, a in clients:
            match = (a @ previous.a.mT if server_round % 2 else b.mT @ previous.b).double()
            has_reference = match.any(-1, keepdim=True).any(-2, keepdim=True)
            best = torch.where(has_reference, _nearest_rotation(match), identity)
            turn = _nearest_rotation(identity.lerp(best, self.rotation)).to(b.dtype)
            turned.append(Factors(b @ turn, turn.mT @ a))
        return mean_of_factors(turned, weights)


def _nearest_rotation(matrix: torch.Tensor) -> torch.Tensor:
    u, _, vt = torch.linalg.svd(matrix)
    u[..., -1] *= torch.linalg.det(u @ vt).sign()[..., None]
    return u @ vt
