"""What a round needs of a method: the clients' objective, and the server's rule."""

from collections.abc import Callable, Iterable, Sequence
from typing import ClassVar, Literal

import torch
from torch import Tensor

from subspace_fl.common.errors import UserError
from subspace_fl.lowrank import Factors, svd, weighted_mean, weighted_sum
from subspace_fl.model import adapter as adapters
from subspace_fl.model.adapter import Adapter, layer_groups, role, stack, unstack
from subspace_fl.objective import Objective

Weights = Sequence[float]  # they sum to 1 over the clients whose update was accepted
# What a method remembers of a stack of layers, which are each tensor's first dimension.
MethodState = dict[str, Tensor]


class Method:
    # A method whose directions are ordered by size can serve clients of lower rank. It names the
    # factor, "a" or "b", that holds the singular values.
    singular_values_in: ClassVar[Literal["a", "b"] | None] = None
    has_momentum: ClassVar[bool] = False  # of its own, so that the server's is off by default

    # Whether the rule may be given the clients' mean factors as its one client, which is all that
    # the server has under secure-sum. A class that changes the rule must say so again.
    from_sums: ClassVar[bool] = False

    def __init_subclass__(cls) -> None:
        if {"combine", "update"} & vars(cls).keys() and "from_sums" not in vars(cls):
            cls.from_sums = False

    def objective(self, server_round: int, layer_count: int) -> Objective:
        return Objective()

    def first_factors(self, peft_start: Factors) -> Factors:
        """The factors of round 0, from PEFT's usual ones, for a stack of layers."""
        return peft_start

    def combine(
        self, clients: Sequence[Factors], weights: Weights, previous: Factors, server_round: int
    ) -> Factors:
        """The new global factors for a stack of layers of one shape."""
        raise NotImplementedError(f"{type(self).__name__} needs a `combine` or an `update`.")

    def update(
        self,
        clients: Sequence[Factors],
        weights: Weights,
        previous: Factors,
        server_round: int,
        state: MethodState,
    ) -> tuple[Factors, MethodState]:
        """`combine` for a method that remembers. `state` is what it returned last, at first {}."""
        return self.combine(clients, weights, previous, server_round), state

    def mix_factors(self, pairs: Sequence[Factors], weights: Weights) -> Factors:
        """A weighted sum of different rounds' results, in the form of the first of them."""
        mixed, (b, a) = svd(weighted_sum(pairs, weights), pairs[0].rank), pairs[0]
        if _is_identity(b.mT @ b):
            return mixed.orthonormal_b()
        return mixed.orthonormal_a() if _is_identity(a @ a.mT) else mixed.balanced()

    # The same on whole adapters.

    def initialize(self, adapter: Adapter) -> Adapter:
        """Turn a fresh PEFT adapter into this method's start."""
        return _by_stack([adapter], [1.0], lambda pairs, _: self.first_factors(pairs[0]))

    def aggregate(
        self,
        clients: Sequence[Adapter],
        weights: Weights,
        previous: Adapter,
        server_round: int,
        memory: Adapter,
    ) -> tuple[Adapter, Adapter]:
        """The new global adapter, and the method's state by layer, since stacks can change."""
        names, remembered = dict.fromkeys(key.partition(":")[2] for key in memory), {}

        def rule(pairs: Sequence[Factors], layers: Sequence[str]) -> Factors:
            state = {n: torch.stack([memory[f"{layer}:{n}"] for layer in layers]) for n in names}
            pair, state = self.update(pairs, weights, stack(previous, layers), server_round, state)
            for name, tensor in state.items():
                if tensor.shape[:1] != (len(layers),):
                    raise UserError(f"The method's state {name!r} needs one entry for each layer.")
                remembered.update({f"{layer}:{name}": tensor[i] for i, layer in enumerate(layers)})
            return pair

        return previous | _by_stack(clients, weights, rule), remembered

    def mix(self, adapter: Adapter, other: Adapter, share: float) -> Adapter:
        """adapter + share·(other − adapter). A negative share leads away from the other."""
        weights = [1 - share, share]
        return _by_stack(
            [adapter, other], weights, lambda pairs, _: self.mix_factors(pairs, weights)
        )

    def with_rank(self, adapter: Adapter, rank: int) -> Adapter:
        self.check_ranks([rank], adapters.rank_of(adapter))
        return adapters.with_rank(adapter, rank, self.singular_values_in or "")

    def check_ranks(self, ranks: Iterable[int], own_rank: int) -> None:
        if self.singular_values_in is None and any(rank != own_rank for rank in ranks):
            raise UserError(
                f"{type(self).__name__} needs one rank for all clients. "
                "Mixed ranks work with subspace-reg and flexlora."
            )


def _by_stack(
    parts: Sequence[Adapter],
    weights: Weights,
    rule: Callable[[Sequence[Factors], Sequence[str]], Factors],
) -> Adapter:
    """The weighted mean of the heads, and the rule's factors for each stack of layers."""
    merged = dict(parts[0])
    for name in merged:
        if role(name) == "head":
            merged[name] = weighted_mean([part[name] for part in parts], weights)
    for layers in layer_groups(merged, copies=len(parts)):
        merged |= unstack(rule([stack(part, layers) for part in parts], layers), layers)
    return merged


def _is_identity(gram: Tensor) -> bool:
    return torch.allclose(gram, torch.eye(gram.shape[-1]).to(gram), atol=1e-4)
