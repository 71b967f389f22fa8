"""FedSVD (Lee et al., arXiv 2505.12805): clients train B alone, and the server renews A.

Server: U·Σ·Vᵀ = SVD((Σ p_k·B_k)·A); B = U·Σ, A = Vᵀ.
"""

from collections.abc import Sequence

from subspace_fl.lowrank import Factors, mean_of_factors, svd
from subspace_fl.objective import Objective
from subspace_fl.server.method import Weights
from subspace_fl.strategies.base import LoraStrategy


class FedSVD(LoraStrategy):
    from_sums = True

    def objective(self, server_round: int, layer_count: int) -> Objective:
        return Objective(trained_factors="b")

    def combine(
        self, clients: Sequence[Factors], weights: Weights, previous: Factors, server_round: int
    ) -> Factors:
        return svd(mean_of_factors(clients, weights), previous.rank).orthonormal_a()
