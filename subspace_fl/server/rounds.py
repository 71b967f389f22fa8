"""The round loop."""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from subspace_fl.common.console import log
from subspace_fl.common.errors import UserError
from subspace_fl.config.keys import Rules
from subspace_fl.model.adapter import Adapter, layer_names
from subspace_fl.privacy import noise
from subspace_fl.runs.checkpoint import State
from subspace_fl.server import from_sums, momentum, steps
from subspace_fl.server.evaluation import Evaluation
from subspace_fl.server.head_fit import HeadFit, LostError, without_last_fit
from subspace_fl.server.method import Method
from subspace_fl.server.private import PrivateRun
from subspace_fl.server.recorder import Recorder
from subspace_fl.server.screening import screen
from subspace_fl.transport.clients import Clients
from subspace_fl.transport.messages import Reply, Request, Summing, Total

Result = tuple[steps.Outcome, list[str]] | None  # with whose updates it has; None if too few


@dataclass
class Rounds:
    rules: Rules
    seed: int
    lora_alpha: float
    only_sums: bool
    method: Method
    clients: Clients
    evaluation: Evaluation
    recorder: Recorder
    private: PrivateRun | None = None
    reference: Adapter | None = None  # goes with every request, since clients keep nothing
    head_fit: HeadFit | None = None
    _clock: float = field(init=False)
    _dropped: dict[str, str] = field(init=False)  # in this round: who, and why

    def run(self, state: State, *, is_new: bool) -> None:
        fit = self.head_fit
        if fit and is_new:
            state = self._until_enough(partial(self._fit_head, fit.before_training), state)
        if state.round < self.rules.num_server_rounds:
            state = without_last_fit(state)
        self._clock = time.monotonic() - state.seconds
        while state.round < self.rules.num_server_rounds:
            self.recorder.save(state)
            self.evaluation.begin(state)
            state = self._until_enough(self._round, state)
        self.recorder.save(state)
        if fit and fit.is_due(state):
            state = self._until_enough(partial(self._fit_head, fit.after_training), state)
            self.recorder.save(state)
        self.evaluation.begin(state)
        if self.evaluation.is_owed:
            self._until_enough(self._only_evaluate, state)

    def _fit_head(
        self, fit: Callable[[State, list[int], int], State], state: State, attempt: int
    ) -> State | None:
        present = self.clients.present(max(1, self.rules.min_replies, self._fewest_in_a_sum))
        try:
            fitted = fit(state, present, attempt)
        except LostError as error:
            self._drop(state.round, error.failures)
            return None
        self._drop(state.round, fitted.metrics["dropped"])
        dropped = state.metrics["dropped"] | self._dropped
        return replace(fitted, metrics=fitted.metrics | {"dropped": dropped})

    def _round(self, state: State, attempt: int) -> State | None:
        """The next state, or None if too few clients gave a usable reply."""
        if self.private and not self.private.account.may_train:
            return self._pass(state, attempt, self.private)
        least = max(self.rules.min_replies, self._fewest_in_a_sum)
        present = self.clients.present(at_least=max(1, least))
        rules = replace(self.rules, min_replies=least)
        chosen = steps.sample(present, rules, self.seed, state.round + 1, attempt)

        # Where clients evaluate, the last round's result rides along.
        if self.only_sums:
            result = self._from_sums(state, chosen, present, attempt)
        else:
            result = self._in_the_clear(state, chosen, present)
        if result is None or self.evaluation.is_owed:
            return None

        outcome, names = result
        metrics: dict[str, Any] = outcome.metrics | (self.private.metrics() if self.private else {})
        if self.reference:
            metrics["bytes_down"] += len(chosen) * sum(t.nbytes for t in self.reference.values())
        adapter, carried = momentum.advance(state, outcome.adapter, self.method, self.rules)
        return State(
            round=state.round + 1,
            adapter=adapter,
            metrics={**metrics, "clients": names, "dropped": self._dropped},
            geometry=outcome.geometry.details(names) if outcome.geometry else {},
            seconds=time.monotonic() - self._clock,
            carried=carried | outcome.carried,
        )

    def _pass(self, state: State, attempt: int, private: PrivateRun) -> State | None:
        """Each failed try at a private round has used up one of the last rounds."""
        if not self._only_evaluate(state, attempt):
            return None
        log.warning("round %d: no training, since failed tries have spent its ε", state.round + 1)
        return replace(state, round=state.round + 1, metrics=steps.no_metrics() | private.metrics())

    def _in_the_clear(self, state: State, chosen: list[int], present: list[int]) -> Result:
        clients, rules = self.clients, self.rules
        requests = steps.ask(self.method, state.start, state.round + 1, chosen, clients.ranks)
        joined = self.evaluation.joined_with(requests, present)
        self._charge(joined[chosen[0]])
        replies = self._exchange(joined)
        self.evaluation.finish(replies, clients.names)
        updates, unusable = screen(requests, replies, rules.max_update_ratio)
        self._drop(
            state.round + 1, {clients.names[client]: reason for client, reason in unusable.items()}
        )
        if not steps.are_enough(len(updates), len(chosen), rules):
            return None
        outcome = steps.combine(
            *(self.method, state.start, state.carried.get("method", {}), requests, updates),
            by_rows=rules.weighting == "rows",
            lora_alpha=self.lora_alpha,
        )
        return outcome, [clients.names[update.client] for update in updates]

    def _from_sums(
        self, state: State, chosen: list[int], present: list[int], attempt: int
    ) -> Result:
        """All in one sum do the same work, or a part of it would be a sum over fewer."""
        method, start, number = self.method, state.start, state.round + 1
        if chosen != present:
            self._only_evaluate(state, attempt)
        longest = from_sums.longest_movements(start, state.carried, self.rules.max_update_ratio)
        summing = Summing(
            attempt=attempt,
            fewest=self._sharing_the_noise(chosen),
            by_rows=self.rules.weighting == "rows",
            singular_values_in=method.singular_values_in or "",
            longest_movements=longest,
        )
        objective = method.objective(number, len(layer_names(start)))
        riding = self.evaluation.owed_adapter if chosen == present else None
        request = Request(0, number, start, objective, riding, summing=summing)
        gradients = self.private.gradients(objective) if self.private else []
        total, values, movement = self._add_up(request, chosen, gradients)
        self._drop(state.round + 1, total.failures)
        if not movement or not steps.are_enough(len(total.clients), len(chosen), self.rules):
            return None
        if self.private and gradients:
            share = noise.share(summing.fewest) / len(total.clients) ** 0.5
            outcome = self.private.descend(method, state, movement, share)
        else:
            outcome = from_sums.combine(
                method, start, state.carried, number, values, movement, self.lora_alpha
            )
        assert total.vector is not None
        outcome.metrics["bytes_down"] = len(chosen) * sum(
            tensor.nbytes for tensor in start.values()
        )
        outcome.metrics["bytes_up"] = len(total.clients) * total.vector.nbytes
        return outcome, total.clients

    def _only_evaluate(self, state: State, attempt: int) -> State | None:
        if not self.evaluation.is_owed:
            return state
        present = self.clients.present(at_least=max(1, self._fewest_in_a_sum))
        requests = self.evaluation.joined_with({}, present)
        if self.only_sums:
            summing = Summing(attempt=attempt, fewest=self._sharing_the_noise(present))
            request = replace(requests[present[0]], client=0, summing=summing)
            self._dropped |= self._add_up(request, present)[0].failures
        else:
            self._charge(requests[present[0]])
            self.evaluation.finish(self._exchange(requests), self.clients.names)
        return None if self.evaluation.is_owed else state

    def _exchange(self, requests: Mapping[int, Request]) -> dict[int, Reply]:
        whole = {k: replace(request, reference=self.reference) for k, request in requests.items()}
        return self.clients.exchange(whole)

    def _add_up(
        self, request: Request, chosen: list[int], gradients: Sequence[str] = ()
    ) -> tuple[Total, dict[str, float], Adapter]:
        """The total, its values and its mean movement. Both are empty if there is no total."""
        layout = request.layout(self.evaluation.tallies, gradients)
        self._charge(request)
        request = replace(request, reference=self.reference)
        total = self.clients.add_up(request, chosen, layout.size).checked()
        values, movement = ({}, {}) if total.vector is None else layout.decode(total.vector)
        if self.private and (request.train or total.failures):
            self.private.failed = total.failures
        if request.evaluate is not None and request.summing:
            noises = len(total.clients) * noise.share(request.summing.fewest) ** 2
            self.evaluation.finish_from_total(values, total.failures, noises)
        return total, values, movement

    def _charge(self, request: Request) -> None:
        if self.private:
            self.private.account.charge(request)

    def _sharing_the_noise(self, chosen: list[int]) -> int:
        return self.private.fewest([self.clients.names[k] for k in chosen]) if self.private else 0

    @property
    def _fewest_in_a_sum(self) -> int:
        return self.clients.fewest_in_a_sum if self.only_sums else 0

    def _drop(self, number: int, reasons: Mapping[str, str]) -> None:
        for name, reason in reasons.items():
            self._dropped[name] = reason
            log.warning("round %d: dropped %s: %s", number, name, reason)

    def _until_enough(self, work: Callable[[State, int], State | None], state: State) -> State:
        self._dropped = {}
        for attempt in range(self.rules.max_failed_rounds):
            self.evaluation.forgo_if_spent()
            if result := work(state, attempt):
                return result
            log.warning("after round %d: too few usable replies", state.round)
        reasons = "".join(f"\n  {name}: {why}" for name, why in list(self._dropped.items())[:5])
        raise UserError(
            f"Too few clients gave a usable reply, {self.rules.max_failed_rounds} times in a row. "
            f"With resume=true, the run goes on from round {state.round}.{reasons}"
        )
