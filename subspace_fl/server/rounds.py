"""The round loop."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field

from subspace_fl.common.console import log
from subspace_fl.common.errors import UserError
from subspace_fl.config.keys import Rules
from subspace_fl.runs.checkpoint import State
from subspace_fl.server import momentum, steps
from subspace_fl.server.evaluation import Evaluation
from subspace_fl.server.method import Method
from subspace_fl.server.recorder import Recorder
from subspace_fl.server.screening import screen
from subspace_fl.transport.clients import Clients

Dropped = dict[str, str]  # who, and why


@dataclass
class Rounds:
    rules: Rules
    seed: int
    lora_alpha: float
    method: Method
    clients: Clients
    evaluation: Evaluation
    recorder: Recorder
    _clock: float = field(init=False)

    def run(self, state: State) -> None:
        self._clock = time.monotonic() - state.seconds
        while True:
            self.recorder.save(state)
            self.evaluation.begin(state)
            if state.round == self.rules.num_server_rounds:
                break
            state = self._until_enough(self._round, state)
        if self.evaluation.is_owed:
            self._until_enough(self._only_evaluate, state)

    def _round(self, state: State, attempt: int, dropped: Dropped) -> State | None:
        """The next state, or None if too few clients gave a usable reply."""
        rules, method, clients, number = self.rules, self.method, self.clients, state.round + 1
        present = clients.present(at_least=max(1, rules.min_replies))
        chosen = steps.sample(present, rules, self.seed, number, attempt)
        requests = steps.ask(method, state.start, number, chosen, clients.ranks)

        # Where clients evaluate, the last round's result rides along.
        replies = clients.exchange(self.evaluation.joined_with(requests, present))
        self.evaluation.finish(replies, clients.names)
        updates, unusable = screen(requests, replies, rules.max_update_ratio)
        for client, reason in unusable.items():
            dropped[clients.names[client]] = reason
            log.warning("round %d: dropped %s: %s", number, clients.names[client], reason)
        if self.evaluation.is_owed or not steps.are_enough(updates, len(requests), rules):
            return None

        outcome = steps.combine(
            *(method, state.start, state.carried.get("method", {}), requests, updates),
            by_rows=rules.weighting == "rows",
            lora_alpha=self.lora_alpha,
        )
        adapter, carried = momentum.advance(state, outcome.adapter, method, rules)
        names = [clients.names[update.client] for update in updates]
        return State(
            round=number,
            adapter=adapter,
            metrics={**outcome.metrics, "clients": names, "dropped": dropped},
            geometry=outcome.geometry.details(names),
            seconds=time.monotonic() - self._clock,
            carried=carried | {"method": outcome.memory},
        )

    def _only_evaluate(self, state: State, attempt: int, dropped: Dropped) -> State | None:
        requests = self.evaluation.joined_with({}, self.clients.present(at_least=1))
        self.evaluation.finish(self.clients.exchange(requests), self.clients.names)
        return None if self.evaluation.is_owed else state

    def _until_enough(
        self, work: Callable[[State, int, Dropped], State | None], state: State
    ) -> State:
        dropped: Dropped = {}
        for attempt in range(self.rules.max_failed_rounds):
            if result := work(state, attempt, dropped):
                return result
            log.warning("after round %d: too few usable replies", state.round)
        reasons = "".join(f"\n  {name}: {reason}" for name, reason in list(dropped.items())[:5])
        raise UserError(
            f"Too few clients gave a usable reply, {self.rules.max_failed_rounds} times in a row. "
            f"Round {state.round} is saved; resume=true goes on from it.{reasons}"
        )
