"""Subspace-Reg (arXiv 2606.22724): hold every client near one shared low-rank reference.

Client: minimise loss + μ/2·‖ΔW − ΔW_g‖² + α/2·‖B − B_g‖² + λ/2·(‖A‖² + ‖B‖²).
Server: U·Σ·Vᵀ = SVD_r(Σ p_k·B_k·A_k); B_g = U, A_g = Σ·Vᵀ.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from subspace_fl.common.seeds import stream
from subspace_fl.config.keys import MethodKeys
from subspace_fl.lowrank import Factors, svd, weighted_sum
from subspace_fl.objective import Objective
from subspace_fl.server.method import Weights
from subspace_fl.strategies.base import LoraStrategy


@dataclass(kw_only=True)
class SubspaceReg(LoraStrategy):
    mu: float = MethodKeys.mu
    mu_share: float = MethodKeys.mu_share  # if set, it decides μ
    basis_alpha: float = MethodKeys.basis_alpha
    lambda_: float = MethodKeys.lambda_
    init: str = MethodKeys.init

    singular_values_in = "a"
    from_sums = True

    def objective(self, server_round: int, layer_count: int) -> Objective:
        mu = 0.0 if self.mu_share else self.mu
        return Objective(mu=mu, mu_share=self.mu_share, b_pull=self.basis_alpha, decay=self.lambda_)

    def first_factors(self, peft_start: Factors) -> Factors:
        if self.init == "peft":
            return peft_start
        b, a = peft_start
        # A's first entry is a seeded draw that differs between stacks of layers.
        draw = stream(self.seed, "basis", repr(a.flatten()[0].item())).standard_normal(b.shape)
        return Factors(torch.linalg.qr(torch.from_numpy(draw)).Q.to(b), torch.zeros_like(a))

    def combine(
        self, clients: Sequence[Factors], weights: Weights, previous: Factors, server_round: int
    ) -> Factors:
        return svd(weighted_sum(clients, weights), previous.rank).orthonormal_b()
