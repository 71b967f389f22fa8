"""FedProx (Li et al., arXiv 1812.06127) on LoRA's factors.

Client: minimise loss + μ/2·(‖A − A_g‖² + ‖B − B_g‖²), summed over layers. Server: as FedAvg.
"""

from dataclasses import dataclass

from subspace_fl.config.keys import MethodKeys
from subspace_fl.objective import Objective
from subspace_fl.strategies.fedavg import FedAvg


@dataclass(kw_only=True)
class FedProx(FedAvg):
    mu: float = MethodKeys.mu

    def objective(self, server_round: int, layer_count: int) -> Objective:
        pull = self.mu * layer_count  # an Objective takes the mean over layers
        return Objective(a_pull=pull, b_pull=pull)
