"""Errors that the user can fix, which are shown as one message without a traceback."""

import difflib
from collections.abc import Iterable

OLD_KIT = (
    "Kits of version 0.2 no longer work: their keys were made on the server, and their nodes run "
    "whatever is submitted. On the server run `subspace-fl prepare` without --node, and on each "
    "node `subspace-fl join`. docs/deployment.md has the steps."
)


class UserError(Exception):
    """Something is wrong with the config, the model or the machine. Never quotes a row."""


class Refusal(UserError):
    """A node will not do what it is asked. Says nothing of its files, so the server may see it."""


class DataError(UserError):
    """Something is wrong with the data. May quote it, so a node keeps the message to itself."""


class WholeFileError(DataError):
    """Casts doubt on other rows too, so skipping the row that shows it would mend nothing."""


def suggest(name: str, valid: Iterable[str], otherwise: str = "") -> str:
    """A sentence that offers the valid name nearest to `name`, or else lists a few."""
    by_lower = {option.lower(): option for option in valid}
    if nearest := difflib.get_close_matches(name.lower(), by_lower, n=1):
        return f"Did you mean {by_lower[nearest[0]]!r}?"
    return otherwise or f"Choose from {listing(by_lower.values())}."


def listing(names: Iterable[object], most: int = 12) -> str:
    """The first few names, quoted."""
    quoted = [repr(name) for name in names]
    more = f" and {len(quoted) - most} more" if len(quoted) > most else ""
    return ", ".join(quoted[:most]) + more
