"""FedAvg on LoRA's factors, also called FedIT (Zhang et al., arXiv 2305.05644).

Server: B = Σ p_k·B_k, A = Σ p_k·A_k.
"""

from collections.abc import Sequence

from subspace_fl.lowrank import Factors, mean_of_factors
from subspace_fl.server.method import Weights
from subspace_fl.strategies.base import LoraStrategy


class FedAvg(LoraStrategy):
    from_sums = True

    def combine(
        self, clients: Sequence[Factors], weights: Weights, previous: Factors, server_round: int
    ) -> Factors:
        return mean_of_factors(clients, weights)

    def mix_factors(self, pairs: Sequence[Factors], weights: Weights) -> Factors:
        return mean_of_factors(pairs, weights)
