"""What every method shares: sampling clients, checking their replies, and weighting them."""

import math
from abc import abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import ClassVar

import numpy as np
from flwr.app import ArrayRecord, ConfigRecord, Message, MessageType, MetricRecord, RecordDict
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Strategy
from flwr.serverapp.strategy.strategy_utils import aggregate_metricrecords

from subspace_fl import diagnostics
from subspace_fl.adapter import (
    Adapter,
    is_trained,
    layer_groups,
    layer_names,
    rank_of,
    role,
    stack,
    unstack,
    with_rank,
)
from subspace_fl.console import log
from subspace_fl.errors import UserError
from subspace_fl.flower.records import from_record, to_record
from subspace_fl.flower.waiting import wait_for_nodes
from subspace_fl.lowrank import Factors, svd, weighted_mean, weighted_sum
from subspace_fl.objective import Objective
from subspace_fl.seeds import stream
from subspace_fl.strategies.replies import Update, screen

# Sums to 1 over the clients whose update was accepted.
Weights = Sequence[float]


@dataclass(frozen=True)
class Outcome:
    """A round's result. `adapter` and `geometry` are None if too few clients answered."""

    accepted: list[int]
    dropped: dict[int, str]
    adapter: Adapter | None = None
    geometry: diagnostics.Geometry | None = None
    metrics: dict[str, float | None] = field(default_factory=dict)


@dataclass(kw_only=True)
class LoraStrategy(Strategy):
    """A method says what clients minimise (`objective`) and what the server does (`combine`).

    A field that has a config key's name is filled from the run config.
    """

    fraction_train: float = 1.0
    fraction_evaluate: float = 1.0
    min_nodes: int = 2
    min_replies: int = 0  # 0 is half of those asked
    round_timeout: float = 3600.0
    max_update_ratio: float = 10.0
    sampling: str = "turns"
    weighting: str = "rows"
    lora_alpha: float = 16.0
    seed: int = 42
    ranks: Mapping[int, int] = field(default_factory=dict)  # of nodes below the server's rank

    # A method whose directions are ordered by size can serve clients of lower rank. It names the
    # factor, "a" or "b", that holds the singular values.
    singular_values_in: ClassVar[str | None] = None

    def objective(self, server_round: int, layer_count: int) -> Objective:
        return Objective()

    def first_factors(self, peft_start: Factors) -> Factors:
        """The factors of round 0, from PEFT's usual ones, for a stack of layers."""
        return peft_start

    @abstractmethod
    def combine(
        self, clients: Sequence[Factors], weights: Weights, previous: Factors, server_round: int
    ) -> Factors:
        """The new global factors for a stack of layers of one shape."""

    def mix_factors(self, pairs: Sequence[Factors], weights: Weights) -> Factors:
        """A weighted sum of global factors from different rounds, in this method's form."""
        mixed = svd(weighted_sum(pairs, weights), pairs[0].rank).orthonormal_b()
        return self.combine([mixed], [1.0], mixed, server_round=1)

    def mix(self, adapter: Adapter, other: Adapter, share: float) -> Adapter:
        """adapter + share·(other − adapter). A negative share leads away from the other."""
        weights = [1 - share, share]
        return _merge([adapter, other], weights, adapter, lambda x, p, _: self.mix_factors(x, p))

    def initialize(self, adapter: Adapter) -> Adapter:
        """Turn a fresh PEFT adapter into this method's start."""
        adapter = dict(adapter)
        for layers in layer_groups(adapter):
            adapter |= unstack(self.first_factors(stack(adapter, layers)), layers)
        return adapter

    def check_ranks(self, ranks: Iterable[int], own_rank: int) -> None:
        if self.singular_values_in is None and any(rank != own_rank for rank in ranks):
            raise UserError(
                f"{type(self).__name__} needs one rank for all clients. "
                "Mixed ranks work with subspace-reg and flexlora."
            )

    def sample(self, nodes: Iterable[int], server_round: int, attempt: int = 0) -> list[int]:
        """Who trains in a round: a function of the seed, the round and who is there."""
        present = sorted(nodes)
        count = max(1, self.min_replies, math.floor(self.fraction_train * len(present) + 0.5))
        if self.sampling == "turns":
            queue = stream(self.seed, "turns").permutation(len(present))
            order = np.roll(queue, -count * (server_round - 1 + attempt))
        else:
            order = stream(self.seed, "sample", server_round, attempt).permutation(len(present))
        return sorted(present[index] for index in order[:count])

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> list[Message]:
        self._global = adapter = from_record(arrays)
        if not layer_names(adapter):
            raise ValueError("The arrays hold no LoRA factors. Use get_peft_model_state_dict.")
        self._objective = self.objective(server_round, len(layer_names(adapter)))
        nodes = wait_for_nodes(grid, max(self.min_nodes, self.min_replies), self.round_timeout)
        attempt = config.get("attempt", 0)
        assert isinstance(attempt, int)
        by_rank = {rank_of(adapter): (adapter, arrays)}
        self._sent: dict[int, Adapter] = {}
        messages = []
        for node in self.sample(nodes, server_round, attempt):
            rank = self.ranks.get(node, rank_of(adapter))
            if rank not in by_rank:
                smaller = self._with_rank(adapter, rank)
                by_rank[rank] = smaller, to_record(smaller)
            self._sent[node], record = by_rank[rank]
            settings = {"server-round": server_round, "rank": rank, "lora-alpha": self.lora_alpha}
            settings |= self._objective.to_config()
            content = RecordDict({"arrays": record, "config": ConfigRecord({**config, **settings})})
            messages.append(Message(content, node, MessageType.TRAIN, group_id=str(server_round)))
        return messages

    def aggregate(self, server_round: int, replies: Iterable[Message]) -> Outcome:
        """`aggregate_train` with all that there is to know about the round."""
        trained = self._objective.trained_factors
        updates, dropped = screen(replies, self._sent, trained, server_round, self.max_update_ratio)
        accepted = [update.node for update in updates]
        if len(updates) < (self.min_replies or math.ceil(len(self._sent) / 2)):
            return Outcome(accepted, dropped)

        counts = [update.rows if self.weighting == "rows" else 1 for update in updates]
        weights = [count / sum(counts) for count in counts]
        before, rank = self._global, rank_of(self._global)
        clients = [self._with_rank(update.adapter, rank) for update in updates]
        after = _merge(
            clients,
            weights,
            before,
            lambda pairs, p, last: self.combine(pairs, p, last, server_round),
        )
        if not all(tensor.isfinite().all() for tensor in after.values()):
            raise UserError(f"Round {server_round} overflowed. Lower learning-rate.")

        geometry = diagnostics.measure(clients, weights, before, after, self.lora_alpha / rank)
        metrics = geometry.metrics | {
            key: _mean_metric(updates, weights, key)
            for key in ("penalty_gradient_share", "train_loss")
        }
        metrics["examples"] = round(sum(update.metrics.get("examples", 0) for update in updates))
        metrics["bytes_down"] = sum(t.nbytes for sent in self._sent.values() for t in sent.values())
        metrics["bytes_up"] = sum(
            tensor.nbytes
            for update in updates
            for name, tensor in update.adapter.items()
            if is_trained(name, trained)
        )
        return Outcome(accepted, dropped, after, geometry, metrics)

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        outcome = self.aggregate(server_round, replies)
        for node, reason in outcome.dropped.items():
            log.warning("Round %d: dropped node %d: %s", server_round, node, reason)
        if outcome.adapter is None:
            log.warning("Round %d: too few usable replies; the adapter stays.", server_round)
            return None, None
        defined = {key: value for key, value in outcome.metrics.items() if value is not None}
        return to_record(outcome.adapter), MetricRecord({**defined})

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> list[Message]:
        nodes = sorted(grid.get_node_ids())
        order = stream(self.seed, "evaluate", server_round).permutation(len(nodes))
        settings = ConfigRecord({**config, "server-round": server_round})
        return [
            Message(
                RecordDict({"arrays": arrays, "config": settings}),
                nodes[index],
                MessageType.EVALUATE,
            )
            for index in sorted(order[: math.ceil(self.fraction_evaluate * len(nodes))])
        ]

    def aggregate_evaluate(
        self, server_round: int, replies: Iterable[Message]
    ) -> MetricRecord | None:
        contents = [reply.content for reply in replies if reply.has_content()]
        return aggregate_metricrecords(contents, "num-examples") if contents else None

    def summary(self) -> None:
        log.info("%r", self)

    def _with_rank(self, adapter: Adapter, rank: int) -> Adapter:
        self.check_ranks([rank], rank_of(adapter))
        return with_rank(adapter, rank, self.singular_values_in or "")


def _merge(
    adapters: Sequence[Adapter],
    weights: Weights,
    previous: Adapter,
    rule: Callable[[Sequence[Factors], Weights, Factors], Factors],
) -> Adapter:
    """The weighted mean of the heads, and the rule's factors."""
    merged = dict(previous)
    for name in previous:
        if role(name) == "head":
            merged[name] = weighted_mean([adapter[name] for adapter in adapters], weights)
    for layers in layer_groups(previous, copies=len(adapters)):
        pairs = [stack(adapter, layers) for adapter in adapters]
        merged |= unstack(rule(pairs, weights, stack(previous, layers)), layers)
    return merged


def _mean_metric(updates: Sequence[Update], weights: Weights, key: str) -> float | None:
    known = [(p, u.metrics[key]) for u, p in zip(updates, weights, strict=True) if key in u.metrics]
    return sum(p * value for p, value in known) / sum(p for p, _ in known) if known else None
