"""FlexLoRA (Bai et al., arXiv 2402.11505): each client trains at its own rank.

Server: U·Σ·Vᵀ = SVD(Σ p_k·s_k·B_k·A_k); client k gets the top r_k of B = U·Σ / s_k, A = Vᵀ.
The base class brings every client to the server's rank and scale, and back.
"""

from collections.abc import Sequence

from subspace_fl.lowrank import Factors, svd, weighted_sum
from subspace_fl.server.method import Weights
from subspace_fl.strategies.base import LoraStrategy


class FlexLoRA(LoraStrategy):
    singular_values_in = "b"
    from_sums = True

    def combine(
        self, clients: Sequence[Factors], weights: Weights, previous: Factors, server_round: int
    ) -> Factors:
        return svd(weighted_sum(clients, weights), previous.rank).orthonormal_a()
