"""SVD redistribution, a baseline of the Subspace-Reg paper (arXiv 2606.22724).

Server: U·Σ·Vᵀ = SVD_r(Σ p_k·B_k·A_k); B = U·√Σ, A = √Σ·Vᵀ.
"""

from collections.abc import Sequence

import torch

from subspace_fl.lowrank import Factors, svd, weighted_sum
from subspace_fl.strategies.base import LoraStrategy, Weights

NEGLIGIBLE = 1e-6  # of the largest singular value: float32 rounding
PEFT_ROW_NORM = 3**-0.5


class SVDRedistribute(LoraStrategy):
    def combine(
        self, clients: Sequence[Factors], weights: Weights, previous: Factors, server_round: int
    ) -> Factors:
        u, s, vt = svd(weighted_sum(clients, weights), previous.rank)
        # A direction that is zero in both factors never gets a gradient: restart it as PEFT does.
        alive = s > NEGLIGIBLE * s[..., :1]
        of_b, of_a = torch.where(alive, s.sqrt(), 0), torch.where(alive, s.sqrt(), PEFT_ROW_NORM)
        return Factors(u * of_b[..., None, :], of_a[..., :, None] * vt)
