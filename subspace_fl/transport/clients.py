"""The run's clients as the server sees them, and the engine that needs no Flower."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping

from subspace_fl.transport.messages import Reply, Request


class Clients(ABC):
    """A client's number is the same in every run: a partition's, or derived from a node's name."""

    def __init__(self, names: Mapping[int, str], ranks: Mapping[int, int]) -> None:
        self.names = dict(names)
        self.ranks = dict(ranks)  # of those that may be below the server's

    def present(self, at_least: int) -> list[int]:
        """Who can be asked now, after waiting until there are enough."""
        return sorted(self.names)

    @abstractmethod
    def exchange(self, requests: Mapping[int, Request]) -> dict[int, Reply]:
        """A reply for each request, which may be a failure."""


class InProcess(Clients):
    """`subspace-fl run`: the clients take turns in this process."""

    def __init__(
        self, names: Mapping[int, str], ranks: Mapping[int, int], answer: Callable[[Request], Reply]
    ) -> None:
        super().__init__(names, ranks)
        self._answer = answer

    def exchange(self, requests: Mapping[int, Request]) -> dict[int, Reply]:
        return {client: self._answer(requests[client]) for client in sorted(requests)}
