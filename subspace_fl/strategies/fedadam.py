"""FedAdam (Reddi et al., arXiv 2003.00295, Algorithm 2) on LoRA's factors.

Server, for x = B and x = A, with Δ = Σ p_k·x_k − x, from m = 0 and v = τ²:
m ← β₁·m + (1 − β₁)·Δ;  v ← β₂·v + (1 − β₂)·Δ²;  x ← x + η·m / (√v + τ).
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated

import torch
from pydantic import Field

from subspace_fl.lowrank import Factors, mean_of_factors
from subspace_fl.server.method import MethodState, Weights
from subspace_fl.strategies.fedavg import FedAvg


@dataclass(kw_only=True)
class FedAdam(FedAvg):
    eta: Annotated[float, Field(gt=0)] = 0.01
    beta1: Annotated[float, Field(ge=0, lt=1)] = 0.9
    beta2: Annotated[float, Field(ge=0, lt=1)] = 0.99
    tau: Annotated[float, Field(gt=0)] = 1e-3

    has_momentum = True
    from_sums = True

    def update(
        self,
        clients: Sequence[Factors],
        weights: Weights,
        previous: Factors,
        server_round: int,
        state: MethodState,
    ) -> tuple[Factors, MethodState]:
        moved, moments = [], dict(state)
        for name, x, mean in zip("ba", previous, mean_of_factors(clients, weights), strict=True):
            m = state.get(f"m_{name}", torch.zeros_like(x)).lerp(mean - x, 1 - self.beta1)
            v = state.get(f"v_{name}", torch.full_like(x, self.tau**2))
            v = v.lerp((mean - x) ** 2, 1 - self.beta2)
            moved.append(x + self.eta * m / (v.sqrt() + self.tau))
            moments |= {f"m_{name}": m, f"v_{name}": v}
        return Factors(*moved), moments
