"""Waiting for nodes, aloud and not for ever."""

import time
from collections.abc import Callable, Iterable

from subspace_fl.common.console import duration, log
from subspace_fl.common.errors import UserError

REMIND_EVERY = 30.0
SILENT_FOR = 1.0  # a simulation's nodes register within moments


def wait_for_nodes(ready: Callable[[], Iterable[int]], wanted: int, timeout: float) -> list[int]:
    started = time.monotonic()
    remind_at = SILENT_FOR
    while len(nodes := list(ready())) < wanted:
        waited = time.monotonic() - started
        if waited > timeout:
            raise UserError(
                f"Only {len(nodes)} of the {wanted} nodes needed were ready after "
                f"{duration(timeout)}. Start more, or change min-nodes, min-replies or "
                "round-timeout."
            )
        if waited >= remind_at:
            log.info("Waiting for nodes: %d of the %d needed are ready.", len(nodes), wanted)
            remind_at += REMIND_EVERY
        time.sleep(0.2)
    return nodes
