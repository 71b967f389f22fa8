"""Scoring each round's adapter, on the server's rows or from the clients' sums."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from subspace_fl.common.console import log
from subspace_fl.common.errors import UserError
from subspace_fl.config.keys import Rules
from subspace_fl.data.federated import FederatedData
from subspace_fl.experiment import Recipe, reference
from subspace_fl.model.adapter import Adapter
from subspace_fl.model.lora import LoraModel
from subspace_fl.privacy.accounting import Spent
from subspace_fl.runs.checkpoint import State
from subspace_fl.server.private import Account, readable_scores
from subspace_fl.tasks.base import Task
from subspace_fl.training import scoring
from subspace_fl.transport.messages import SCORE_SUMS, Reply, Request

Scores = dict[str, Any]


class Evaluation:
    def __init__(
        self,
        rules: Rules,
        task: Task,
        score_here: Callable[[State], Scores],
        record: Callable[[State, Scores], None],
        account: Account | None = None,
    ) -> None:
        self._account = account  # of a private run
        self._rules, self._task, self._score_here, self._record = rules, task, score_here, record
        self._owed: tuple[State, Scores] | None = None

    @property
    def is_owed(self) -> bool:
        """Whether a round's record waits for the clients' sums."""
        return self._owed is not None

    @property
    def owed_adapter(self) -> Adapter | None:
        return self._owed[0].adapter if self._owed else None

    @property
    def tallies(self) -> Sequence[str]:
        return self._task.tally_names

    def begin(self, state: State) -> None:
        rules = self._rules
        due = rules.evaluates(state.round)
        scores = self._score_here(state) if due else {}
        if not all(map(math.isfinite, scoring.numbers_in(scores).values())):
            raise UserError(f"The loss is not finite in round {state.round}. Lower learning-rate.")
        if due and rules.evaluation == "federated":
            self._owed = state, scores
        else:
            self._record(state, scores)

    def forgo_if_spent(self) -> None:
        """Failed tries may have used up what a private run has for this evaluation."""
        if not (self._owed and self._account):
            return
        state = self._owed[0]
        if not self._account.may_score(last=state.round == self._rules.num_server_rounds):
            log.warning("round %d: no scores, since other tries have spent their ε", state.round)
            self._settle({})

    def joined_with(self, requests: dict[int, Request], present: list[int]) -> dict[int, Request]:
        """One request for each client, since a message costs a node a round trip."""
        if not self._owed:
            return requests
        state = self._owed[0]
        last = state.round == self._rules.num_server_rounds
        return {
            k: replace(requests.get(k, Request(k, state.round)), evaluate=state.adapter, last=last)
            for k in present
        }

    def finish(self, replies: Mapping[int, Reply], names: Mapping[int, str]) -> None:
        """From each client's own sums, which also give scores by client."""
        if not self._owed:
            return
        required, known = dict.fromkeys(SCORE_SUMS, math.nan), {*SCORE_SUMS, *self.tallies}
        counts = () if self._account else SCORE_SUMS if self._task.signed_tallies else known
        usable, missing = {}, {}
        for client, reply in sorted(replies.items()):
            sums = required | {key: value for key, value in reply.sums.items() if key in known}
            is_negative = any(sums.get(name, 0) < 0 for name in counts)  # noise can make one so
            if is_negative or not all(map(math.isfinite, sums.values())):
                fault = "NaN, infinity or a negative count in its evaluation"
                missing[names[client]] = reply.failure or fault
            elif sums["rows"] and sums["count"]:
                usable[names[client]] = sums
        # In a private run, one node's scores would be mostly noise.
        details = {} if self._account else {"by_client": by_client(self._task, usable)}
        self.finish_from_total(scoring.total(usable.values()), missing, len(usable), **details)

    def finish_from_total(
        self, total: Mapping[str, float], missing: Mapping[str, str], noises: float, **details: Any
    ) -> None:
        """`total` is empty if no sum came about. The scores then stay owed.

        In a private run, it holds `noises` times the variance that the plan demands.
        """
        if not self._owed:
            return
        for name, reason in missing.items():
            log.warning("evaluation without %s: %s", name, reason)
        if self._account and total.get("rows"):
            pooled = readable_scores(total, self._task, self._account.plan, noises)
            pooled["not_evaluated"] = missing
        elif total.get("rows") and total["count"]:
            pooled = {**self._task.metrics(total), **details, "not_evaluated": missing}
        elif total and not missing:
            log.warning("No client holds out a row, so there are no scores. Give them eval-data.")
            pooled = {}
        else:
            return
        self._settle(pooled)

    def _settle(self, pooled: Scores) -> None:
        assert self._owed is not None
        (state, scores), self._owed = self._owed, None
        if account := self._account:
            of_scores = account.plan.cost(Spent(scorings=account.spent.scorings))
            epsilon = max(state.metrics["epsilon"], of_scores)
            state = replace(state, metrics=state.metrics | {"epsilon": epsilon})
        self._record(state, pooled | scores)


def score_here(
    recipe: Recipe, model: LoraModel, data: FederatedData, start: Adapter | None, number: int
) -> Scores:
    """A simulation's scores of the loaded adapter in this round, on the rows that no client scores.

    The last round's are also by client, each on its own share of the evaluation rows.
    """
    task, rules = recipe.task, recipe.rules
    scores: Scores = {}
    if rules.evaluation != "federated":
        last = number == rules.num_server_rounds
        owners, names = data.evaluation_sites
        rows = reference.attach(recipe, model, data.evaluation, start)
        each = scoring.by_owner(model, task, rows, owners, last=last)
        scores = task.metrics(scoring.total(each.values()))
        if last and len(names) > 1:
            scores["by_client"] = by_client(task, {names[k]: sums for k, sums in each.items()})
    if len(data.validation_rows):
        rows = reference.attach(recipe, model, data.validation_rows, start)
        found = scoring.numbers_in(task.metrics(scoring.evaluate(model, task, rows)))
        scores |= {f"validation_{key}": value for key, value in found.items()}
    return scores


def by_client(task: Task, sums: Mapping[str, scoring.Sums]) -> dict[str, Scores]:
    return {
        name: {"rows": own["rows"], **scoring.numbers_in(task.metrics(own))}
        for name, own in sums.items()
    }
