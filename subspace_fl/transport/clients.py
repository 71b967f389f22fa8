"""The run's clients as the server sees them, and the engine that needs no Flower."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import replace

import numpy as np

from subspace_fl.transport.messages import Reply, Request, Total

REPLIES_AT_ONCE = 64  # in memory, while they are added up


class Clients(ABC):
    """A client's number is the same in every run: a partition's, or derived from a node's name."""

    def __init__(self, names: Mapping[int, str], ranks: Mapping[int, int]) -> None:
        self.names = dict(names)
        self.ranks = dict(ranks)  # of those that may be below the server's
        self.relaxations: set[str] = set()  # of protections, by nodes' operators
        self._least: dict[int, int] = {}

    @property
    def fewest_in_a_sum(self) -> int:
        """By the strictest node's policy."""
        return max(self._least.values(), default=1)

    def present(self, at_least: int) -> list[int]:
        """Who can be asked now, after waiting until there are enough."""
        return sorted(self.names)

    @abstractmethod
    def exchange(self, requests: Mapping[int, Request]) -> dict[int, Reply]:
        """A reply for each request, which may be a failure."""

    def announce(self, scores: dict[str, float]) -> None:  # noqa: B027
        """Tell the run's result to clients that keep one."""

    def add_up(self, request: Request, chosen: list[int], size: int) -> Total:
        """The sum of the replies' vectors. A simulation needs no masks: they would cancel."""
        return self.add_up_unmasked(request, chosen, size)

    def add_up_unmasked(self, request: Request, chosen: list[int], size: int) -> Total:
        total, names, failures = np.zeros(size, np.int64), [], {}
        for first in range(0, len(chosen), REPLIES_AT_ONCE):
            some = chosen[first : first + REPLIES_AT_ONCE]
            replies = self.exchange({client: replace(request, client=client) for client in some})
            for client, reply in sorted(replies.items()):
                if reply.failure or len(reply.vector) != size:
                    failures[self.names[client]] = reply.failure or "its array has the wrong size"
                else:
                    total += reply.vector
                    names.append(self.names[client])
        return Total(total if names else None, names, failures)


class InProcess(Clients):
    """`subspace-fl run`: the clients take turns in this process."""

    def __init__(
        self, names: Mapping[int, str], ranks: Mapping[int, int], answer: Callable[[Request], Reply]
    ) -> None:
        super().__init__(names, ranks)
        self._answer = answer

    def exchange(self, requests: Mapping[int, Request]) -> dict[int, Reply]:
        return {client: self._answer(requests[client]) for client in sorted(requests)}
