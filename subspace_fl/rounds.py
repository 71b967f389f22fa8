"""The round loop."""

import math
import re
import time
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from flwr.app import ArrayRecord, ConfigRecord, Message, MessageType

from subspace_fl import diagnostics, heads, momentum, warm_start
from subspace_fl.config import Config, items
from subspace_fl.console import log
from subspace_fl.data.federated import FederatedData
from subspace_fl.errors import UserError
from subspace_fl.flower.clients import Clients
from subspace_fl.flower.records import to_record
from subspace_fl.rows import LabelledText
from subspace_fl.runs.folder import State
from subspace_fl.runs.recorder import Recorder
from subspace_fl.strategies.base import LoraStrategy, Outcome
from subspace_fl.tasks.base import Task
from subspace_fl.training import classifier, loop
from subspace_fl.training.model import LoraModel

SUMS = ("rows", "count", "loss-sum", "correct")
WORD_JOINER = re.compile(r"(?<=\w)[_-](?=\w)")


def first_adapter(
    config: Config, model: LoraModel, task: Task, strategy: LoraStrategy, *, named: bool
) -> State:
    adapter = model.new_adapter(config.rank, config.seed)
    labels, kept = items(config.labels), {}
    if model.saved_output:
        kept = heads.keep_by_name(model.saved_output, model.checkpoint.classes, labels, "the model")
    elif labels and not config.init_adapter:
        log.info("%-10s new", "head")
    if config.skew_aware and not kept:
        names = [LabelledText(WORD_JOINER.sub(" ", label)) for label in labels]
        model.load(adapter, config.lora_alpha)
        adapter |= classifier.start_from_names(model, task.encode(names))
    adapter |= kept
    if config.init_adapter:
        adapter = warm_start.load_onto(adapter, model, config, named=named)
    else:
        adapter = strategy.initialize(adapter)
    undefined = dict.fromkeys((*diagnostics.KEYS, "penalty_gradient_share", "train_loss"))
    nothing_yet = {"examples": 0, "bytes_down": 0, "bytes_up": 0, "clients": [], "dropped": {}}
    return State(0, adapter, undefined | nothing_yet)


@dataclass
class Rounds:
    config: Config
    strategy: LoraStrategy
    clients: Clients
    recorder: Recorder
    model: LoraModel
    task: Task
    data: FederatedData | None  # None in a deployment

    def run(self, start: State) -> None:
        state: State | None = start
        self._clock = time.monotonic() - start.seconds
        while state is not None:
            self.recorder.save(state)
            state = self._advance(state)

    def _advance(self, state: State) -> State | None:
        """Evaluate and record a round's adapter, and train the next round if there is one.

        Where clients evaluate, one exchange does both.
        """
        config = self.config
        last = state.round == config.num_server_rounds
        due = last or (config.eval_every > 0 and state.round % config.eval_every == 0)
        unrecorded = due and config.evaluation == "federated"
        scores = self._evaluate_here(state) if due else {}
        if not unrecorded:
            self.recorder.record(state, scores)

        start, dropped = to_record(state.start), {}
        result = to_record(state.adapter) if unrecorded and state.carried else start
        for attempt in range(config.max_failed_rounds):
            settings = ConfigRecord({"attempt": attempt})
            training = []
            if not last:
                training = self.strategy.configure_train(
                    state.round + 1, start, settings, self.clients
                )
            evaluating = self._ask_to_evaluate(state.round, result, training) if unrecorded else []
            replies = self.clients.exchange(
                [*training, *(m for m in evaluating if m not in training)]
            )
            if unrecorded and (federated := self._pool_evaluations(evaluating, replies)):
                self.recorder.record(state, federated | scores)
                unrecorded = False
            if last and not unrecorded:
                return None
            if training:
                answers = [r for r in replies if r.metadata.message_type == MessageType.TRAIN]
                outcome = self.strategy.aggregate(state.round + 1, answers)
                for client, reason in outcome.dropped.items():
                    name = self.clients.names[client]
                    dropped[name] = reason
                    log.warning("round %d: dropped %s: %s", state.round + 1, name, reason)
                if outcome.adapter is not None and not unrecorded:
                    return self._next_state(state, outcome, dropped)
            log.warning("round %d: too few usable replies", state.round + (not last))
        reasons = "".join(f"\n  {name}: {reason}" for name, reason in list(dropped.items())[:5])
        raise UserError(
            f"Too few clients gave a usable reply, {config.max_failed_rounds} times in a row. "
            f"Round {state.round} is saved; resume=true goes on from it.{reasons}"
        )

    def _next_state(self, state: State, outcome: Outcome, dropped: dict[str, str]) -> State:
        assert outcome.adapter is not None and outcome.geometry is not None
        names = [self.clients.names[client] for client in outcome.accepted]
        adapter, carried = momentum.advance(state, outcome.adapter, self.strategy, self.config)
        return State(
            state.round + 1,
            adapter,
            {**outcome.metrics, "clients": names, "dropped": dropped},
            {
                "clients": names[: diagnostics.CLIENTS_KEPT],
                "update_cosines": outcome.geometry.update_cosines,
                "layer_overlaps": outcome.geometry.layer_overlaps,
            },
            time.monotonic() - self._clock,
            carried,
        )

    def _evaluate_here(self, state: State) -> dict[str, Any]:
        if self.data is None:
            return {}
        self.model.load(state.adapter, self.config.lora_alpha)
        scores: dict[str, float] = {}
        for prefix, rows in (("", self.data.evaluation), ("validation_", self.data.validation)):
            if len(rows) and (prefix or self.config.evaluation != "federated"):
                sums = loop.evaluate(self.model, self.task, rows, self.config.max_tokens_per_pass)
                if not math.isfinite(sums["loss-sum"]):
                    raise UserError(
                        f"The loss is not finite in round {state.round}. Lower learning-rate."
                    )
                scores |= {prefix + key: value for key, value in self.task.metrics(sums).items()}
        return scores

    def _ask_to_evaluate(
        self, server_round: int, arrays: ArrayRecord, training: Iterable[Message]
    ) -> list[Message]:
        """A message for each client: its train message, where it has one."""
        riding = {message.metadata.dst_node_id: message for message in training}
        for message in riding.values():
            name = "arrays" if message.content["arrays"] is arrays else "result"
            message.content[name] = arrays
            message.content.config_records["config"]["evaluate"] = name
        own = self.strategy.configure_evaluate(server_round, arrays, ConfigRecord(), self.clients)
        return [riding.get(message.metadata.dst_node_id, message) for message in own]

    def _pool_evaluations(self, asked: list[Message], replies: list[Message]) -> dict[str, Any]:
        """Scores over all clients' rows and by client; empty if no client had any."""
        by_message = {reply.metadata.reply_to_message_id: reply for reply in replies}
        by_client: dict[str, Any] = {}
        missing = {}
        for message in asked:
            name = self.clients.names[message.metadata.dst_node_id]
            reply = by_message.get(message.metadata.message_id)
            if reply is None or reply.has_error():
                missing[name] = reply.error.reason if reply else "no reply in time"
                continue
            sums: Any = reply.content.get("evaluation", {})
            if not all(
                isinstance(sums.get(k), int | float) and 0 <= sums[k] < math.inf for k in SUMS
            ):
                missing[name] = "NaN, infinity or a negative count in its evaluation"
            elif sums["rows"] and sums["count"]:
                by_client[name] = sums
        for name, reason in missing.items():
            log.warning("evaluation without %s: %s", name, reason)
        if not by_client:
            return {}
        total = {key: sum(sums[key] for sums in by_client.values()) for key in SUMS}
        each = {name: {"rows": s["rows"], **self.task.metrics(s)} for name, s in by_client.items()}
        return {**self.task.metrics(total), "by_client": each, "not_evaluated": missing}
