"""A node's account of the privacy that it has spent. The runs' ε add up to its budget."""

from collections.abc import Iterator
from contextlib import contextmanager

from filelock import FileLock
from pydantic import TypeAdapter

from subspace_fl.client.home import Home
from subspace_fl.common import files
from subspace_fl.common.errors import Refusal
from subspace_fl.privacy.accounting import Plan, Spent
from subspace_fl.privacy.roster import Strict

LEDGER = "ledger.json"


class Entry(Strict):
    plan: Plan
    eval_fraction: float  # with another, a row could be both trained on and scored
    spent: Spent = Spent()
    epsilon: float = 0.0


ENTRIES = TypeAdapter(dict[str, Entry])  # by run


class Ledger:
    def __init__(self, home: Home) -> None:
        self._file, self._policy = home.path / LEDGER, home.policy

    def entries(self) -> dict[str, Entry]:
        with files.reading(self._file):
            return ENTRIES.validate_json(self._file.read_bytes() if self._file.exists() else "{}")

    def admit(self, run: str, plan: Plan | None, eval_fraction: float) -> None:
        """Refuse a run unless the policy allows it, and the budget has room for all of it."""
        policy = self._policy
        if plan is None:
            if policy.epsilon != "none":
                raise Refusal("its policy does not allow a run without privacy (epsilon)")
            return
        entries = self.entries()
        own = entries.pop(run, None)
        if own and (own.plan, own.eval_fraction) != (plan, eval_fraction):
            raise Refusal("the run's noise or its held-out share has changed since it began")
        if policy.epsilon == "none":
            return
        if plan.delta > policy.delta:
            raise Refusal(f"its policy does not allow delta above {policy.delta:g}")
        if plan.epsilon > policy.epsilon:
            raise Refusal(
                f"its policy does not allow epsilon above {policy.epsilon:g}, and the run costs "
                f"{plan.epsilon:.2f}"
            )
        if (
            used := sum(entry.epsilon for entry in entries.values())
        ) + plan.epsilon > policy.budget:
            raise Refusal(
                f"its privacy budget is {policy.budget:g}, of which other runs have spent "
                f"{used:.2f}, and this run costs {plan.epsilon:.2f}"
            )

    def spend(self, run: str, plan: Plan, eval_fraction: float, more: Spent) -> float:
        """On disk before the work begins. Returns the run's ε so far."""
        with self._changing() as entries:
            self.admit(run, plan, eval_fraction)
            entry = entries.setdefault(run, Entry(plan=plan, eval_fraction=eval_fraction))
            entry.spent = entry.spent.plus(more)
            if entry.spent.trainings > plan.trainings or entry.spent.scorings > plan.scorings:
                raise Refusal("the run has used up its epsilon")
            entry.epsilon = plan.cost(entry.spent)
        return entry.epsilon

    def __str__(self) -> str:
        used = sum(entry.epsilon for entry in self.entries().values())
        if self._policy.epsilon == "none":
            return (
                f"Its policy allows runs without privacy. Private ones have spent ε = {used:.2f}."
            )
        return f"Of its privacy budget, ε = {self._policy.budget:g}, it has spent {used:.2f}."

    @contextmanager
    def _changing(self) -> Iterator[dict[str, Entry]]:
        with FileLock(self._file.with_suffix(".lock")):
            entries = self.entries()
            yield entries
            files.write_whole(self._file, ENTRIES.dump_json(entries, indent=2))
            files.sync_folder(self._file.parent)
