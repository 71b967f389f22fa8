"""`flwr run .` on one machine: client k is partition k, on whichever node is free."""

import time
from collections.abc import Mapping

from flwr.app import Message
from flwr.serverapp import Grid

from subspace_fl.common.errors import UserError
from subspace_fl.transport import envelope, wire
from subspace_fl.transport.clients import Clients
from subspace_fl.transport.messages import Briefing, Reply, Request

POLL_SECONDS = 0.02


class Simulation(Clients):
    """A node has one message at a time.

    Flower starts a worker for every two cores, and each one that gets a message loads a model. It
    reuses the worker that finished last, so no more of them get one than are busy at a time.
    """

    def __init__(
        self,
        names: Mapping[int, str],
        ranks: Mapping[int, int],
        grid: Grid,
        briefing: Briefing,
        warming_up: Mapping[str, int],
    ) -> None:
        super().__init__(names, ranks)
        self._grid, self._briefing = grid, briefing
        self._free: list[int] = []
        # By message id: the node, and the client that it is working for.
        self._busy: dict[str, tuple[int, int | None]] = {
            k: (n, None) for k, n in warming_up.items()
        }

    def exchange(self, requests: Mapping[int, Request]) -> dict[int, Reply]:
        waiting = sorted(requests, reverse=True)
        replies: dict[int, Reply] = {}
        packer = wire.Packer(self._briefing)
        while len(replies) < len(requests):
            while self._free and waiting:
                node, client = self._free.pop(), waiting.pop()
                packet = wire.pack(*packer.ask(requests[client]))
                (key,) = self._grid.push_messages([envelope.address(packet, node)])
                self._busy[key] = node, client
            time.sleep(POLL_SECONDS)
            for message in self._grid.pull_messages(list(self._busy)):
                node, answered = self._busy.pop(message.metadata.reply_to_message_id)
                self._free.append(node)
                if answered is not None:
                    replies[answered] = _unless_failed(message, requests[answered])
        return replies


def _unless_failed(message: Message, request: Request) -> Reply:
    """Dropping a failed client would bias the run, and Ray does not replace a dead worker."""
    if not message.has_error():
        packet = envelope.unwrap(message.content)
        if failure := (answer := wire.read(wire.Answer, packet)).failure:
            raise UserError(failure)
        return wire.read_reply(answer, packet.arrays, request)
    raise UserError(
        f"A simulated client failed: {message.error.reason!s:.1500}\nIf memory ran out, use fewer "
        "nodes or a lower max-tokens-per-pass. resume=true goes on from the last round."
    )
