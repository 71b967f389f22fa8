"""SVD redistribution, a baseline of the Subspace-Reg paper (arXiv 2606.22724).

Server: U·Σ·Vᵀ = SVD_r(Σ p_k·B_k·A_k); B = U·√Σ, A = √Σ·Vᵀ.
"""

from collections.abc import Sequence

from subspace_fl.lowrank import Factors, svd, weighted_sum
from subspace_fl.server.method import Weights
from subspace_fl.strategies.base import LoraStrategy


class SVDRedistribute(LoraStrategy):
    from_sums = True

    def combine(
        self, clients: Sequence[Factors], weights: Weights, previous: Factors, server_round: int
    ) -> Factors:
        return svd(weighted_sum(clients, weights), previous.rank).balanced()
