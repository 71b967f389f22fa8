"""What the server does after any method's rule: momentum, and an average over rounds."""

from subspace_fl.config.keys import Rules
from subspace_fl.model.adapter import Adapter
from subspace_fl.runs.checkpoint import State
from subspace_fl.server.method import Method


def advance(
    state: State, combined: Adapter, method: Method, rules: Rules
) -> tuple[Adapter, dict[str, Adapter]]:
    """The next state's adapter and what it carries, from the new round's combined adapter y:

    clients go on from y + momentum·(y − the last y), as in Nesterov's method;
    the run's adapter x becomes y + keep·(x − y).
    """
    done = state.round
    carried = {}
    if momentum := float(rules.server_momentum):
        ahead = method.mix(combined, state.carried.get("combined", state.adapter), -momentum)
        carried = {"combined": combined, "start": ahead}
    # Early on, round t counts t times, so that the untrained start is soon forgotten.
    if keep := min(rules.averaging, done / (done + 2)):
        return method.mix(combined, state.adapter, keep), {"start": combined} | carried
    return combined, carried
