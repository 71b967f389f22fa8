"""A method as a Flower Strategy, for other people's apps. Our own server needs none of it."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, fields

from flwr.app import ArrayRecord, ConfigRecord, Message, MessageType, MetricRecord, RecordDict
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Strategy
from flwr.serverapp.strategy.strategy_utils import aggregate_metricrecords

from subspace_fl.common.console import log
from subspace_fl.common.seeds import stream
from subspace_fl.config.keys import Basics, Lora, Rules
from subspace_fl.model.adapter import Adapter, layer_names, rank_of
from subspace_fl.server import steps
from subspace_fl.server.method import Method
from subspace_fl.server.screening import screen
from subspace_fl.transport.messages import Reply
from subspace_fl.transport.records import from_record, to_record
from subspace_fl.transport.waiting import wait_for_nodes


@dataclass(kw_only=True)
class LoraStrategy(Method, Strategy):
    """A method says what clients minimise (`objective`) and what the server does (`combine`).

    A field that has a config key's name is filled from the run config, and any other that a
    subclass adds from `strategy-options`.
    """

    fraction_train: float = Rules.fraction_train
    fraction_evaluate: float = 1.0
    min_nodes: int = Rules.min_nodes
    min_replies: int = Rules.min_replies
    round_timeout: float = Rules.round_timeout
    max_update_ratio: float = Rules.max_update_ratio
    sampling: str = Rules.sampling
    weighting: str = Rules.weighting
    lora_alpha: float = Lora.lora_alpha
    seed: int = Basics.seed
    ranks: Mapping[int, int] = field(default_factory=dict)  # of nodes below the server's rank
    _memory: Adapter = field(default_factory=dict, init=False, repr=False)

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> list[Message]:
        self._start = from_record(arrays)
        if not layer_names(self._start):
            raise ValueError("The arrays hold no LoRA factors. Use get_peft_model_state_dict.")
        wanted = max(self.min_nodes, self.min_replies)
        nodes = wait_for_nodes(grid.get_node_ids, wanted, self.round_timeout)
        chosen = steps.sample(nodes, self._rules, self.seed, server_round)
        self._requests = steps.ask(self, self._start, server_round, chosen, self.ranks)
        messages = []
        for node, request in self._requests.items():
            assert request.train is not None
            sent = arrays if request.train is self._start else to_record(request.train)
            settings = {"server-round": server_round, "rank": rank_of(request.train)}
            told = {
                **config,
                **settings,
                "lora-alpha": self.lora_alpha,
                **request.objective.to_config(),
            }
            content = RecordDict({"arrays": sent, "config": ConfigRecord(told)})
            messages.append(Message(content, node, MessageType.TRAIN, group_id=str(server_round)))
        return messages

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        by_node = {reply.metadata.src_node_id: _read(reply) for reply in replies}
        updates, dropped = screen(self._requests, by_node, self.max_update_ratio)
        for node, reason in dropped.items():
            log.warning("Round %d: dropped node %d: %s", server_round, node, reason)
        if not steps.are_enough(len(updates), len(self._requests), self._rules):
            log.warning("Round %d: too few usable replies; the adapter stays.", server_round)
            return None, None
        outcome = steps.combine(
            *(self, self._start, self._memory if server_round > 1 else {}, self._requests, updates),
            by_rows=self.weighting == "rows",
            lora_alpha=self.lora_alpha,
        )
        self._memory = outcome.carried["method"]
        defined = {key: value for key, value in outcome.metrics.items() if value is not None}
        return to_record(outcome.adapter), MetricRecord({**defined})

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> list[Message]:
        nodes = sorted(grid.get_node_ids())
        order = stream(self.seed, "evaluate", server_round).permutation(len(nodes))
        told = ConfigRecord({**config, "server-round": server_round})
        return [
            Message(
                RecordDict({"arrays": arrays, "config": told}), nodes[index], MessageType.EVALUATE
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

    @property
    def _rules(self) -> Rules:
        return Rules(
            **{f.name: getattr(self, f.name) for f in fields(Rules) if hasattr(self, f.name)}
        )


def _read(message: Message) -> Reply:
    """A reply as any Flower client writes it, with records under names of its own."""
    if message.has_error():
        return Reply(failure=message.error.reason or f"error {message.error.code}")
    arrays = list(message.content.array_records.values())
    counted = [
        found for found in message.content.metric_records.values() if "num-examples" in found
    ]
    if len(arrays) != 1 or len(counted) != 1:
        return Reply(
            failure="a reply needs one ArrayRecord, and one MetricRecord with num-examples"
        )
    try:
        numbers = {key: value for key, value in counted[0].items() if not isinstance(value, list)}
        return Reply(from_record(arrays[0]), numbers)
    except (ValueError, TypeError):
        return Reply(failure="its arrays cannot be read")
