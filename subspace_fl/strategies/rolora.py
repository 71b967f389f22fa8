"""RoLoRA (Chen et al., arXiv 2502.01755): train one factor at a time, so averaging is exact.

Server: B = Σ p_k·B_k in odd rounds, A = Σ p_k·A_k in even ones.
"""

from subspace_fl.objective import Objective
from subspace_fl.strategies.fedavg import FedAvg


class RoLoRA(FedAvg):
    def objective(self, server_round: int, layer_count: int) -> Objective:
        return Objective(trained_factors="b" if server_round % 2 else "a")
