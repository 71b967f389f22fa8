"""FFA-LoRA (Sun et al., arXiv 2403.12313): A keeps its random start, so averaging is exact.

Server: B = Σ p_k·B_k.
"""

from subspace_fl.objective import Objective
from subspace_fl.strategies.fedavg import FedAvg


class FFALoRA(FedAvg):
    def objective(self, server_round: int, layer_count: int) -> Objective:
        return Objective(trained_factors="b")
