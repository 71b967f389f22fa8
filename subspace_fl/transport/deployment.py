"""Real machines: a node is a client, known by the name that its operator gave it."""

import time
from collections.abc import Mapping

from flwr.app import Message
from flwr.serverapp import Grid

from subspace_fl.common.console import log
from subspace_fl.common.errors import UserError
from subspace_fl.common.seeds import derive_seed
from subspace_fl.transport import wire
from subspace_fl.transport.clients import Clients
from subspace_fl.transport.messages import NO_REPLY, Briefing, Reply, Request
from subspace_fl.transport.waiting import REMIND_EVERY, wait_for_nodes

ASK_AGAIN_AFTER = 60.0  # a refused node may have been restarted with its fault mended
POLL_SECONDS = 0.25


class Deployment(Clients):
    """Greets each node when it appears. A node takes part once it has answered."""

    def __init__(self, grid: Grid, briefing: Briefing, timeout: float) -> None:
        super().__init__({}, {})
        self._grid, self._briefing, self._timeout = grid, briefing, timeout
        self._nodes: dict[int, int] = {}  # by client
        self._greetings: dict[str, int] = {}  # unanswered: message id -> node
        self._refused_at: dict[int, float] = {}
        self._assembled = self._starting = False

    def assemble(self, wanted: int, *, resuming: bool) -> None:
        """Wait for enough nodes, and then for the other connected ones, which are only slower."""
        self._starting = not resuming
        started = reminded = time.monotonic()
        self.present(wanted)
        while self._greetings and time.monotonic() < started + self._timeout:
            if time.monotonic() > reminded + REMIND_EVERY:
                reminded = time.monotonic()
                log.info("Waiting for %d more nodes to read their data.", len(self._greetings))
            time.sleep(POLL_SECONDS)
            self._take_attendance()
        self._assembled, self._starting = True, False

    def present(self, at_least: int) -> list[int]:
        return sorted(wait_for_nodes(self._take_attendance, at_least, self._timeout))

    def exchange(self, requests: Mapping[int, Request]) -> dict[int, Reply]:
        packer = wire.Packer(self._briefing, self._timeout)
        messages = [packer.message(request, self._nodes[k]) for k, request in requests.items()]
        pushed = zip(self._grid.push_messages(messages), requests, strict=True)
        waiting = {key: client for key, client in pushed if key}  # a node that just left gets none
        replies, deadline = dict.fromkeys(requests, NO_REPLY), time.monotonic() + self._timeout
        while waiting and time.monotonic() < deadline:
            time.sleep(POLL_SECONDS)
            for message in self._grid.pull_messages(list(waiting)):
                # A dead node's reply does not bear its id, so go by the message that it answers.
                replies[waiting.pop(message.metadata.reply_to_message_id)] = wire.read_reply(
                    message
                )
        return replies

    def _take_attendance(self) -> list[int]:
        online = set(self._grid.get_node_ids())
        for client, node in list(self._nodes.items()):
            if node not in online:
                log.warning("Node %s went offline.", self.names[client])
                del self._nodes[client]
        self._greetings = {key: node for key, node in self._greetings.items() if node in online}
        if self._greetings:
            for reply in self._grid.pull_messages(list(self._greetings)):
                if greeted := self._greetings.pop(reply.metadata.reply_to_message_id, None):
                    self._admit(greeted, reply)
        now = time.monotonic()
        resting = {node for node, when in self._refused_at.items() if now < when + ASK_AGAIN_AFTER}
        for node in online - resting - {*self._nodes.values(), *self._greetings.values()}:
            greeting = wire.Packer(self._briefing, self._timeout).greeting(node, self._starting)
            self._greetings |= {key: node for key in self._grid.push_messages([greeting]) if key}
        return list(self._nodes)

    def _admit(self, node: int, reply: Message) -> None:
        if reply.has_error():
            fatal = reply.error.code == wire.DATA_CHANGED
            self._refuse(node, wire.reason_of(reply.error), fatal=fatal)
            return
        about = reply.content.config_records["node"]
        name = str(about["name"])
        client = derive_seed("node", name)
        if client in self._nodes:
            self._refuse(node, f"two nodes are named {name!r}. Give each its own name.", fatal=True)
            return
        self._nodes[client], self.names[client] = node, name
        if isinstance(rank := about["rank"], int):
            self.ranks[client] = rank
        log.info(
            "Node %s is ready: %s training and %s held-out rows (%s truncated, %s skipped).",
            *(about[key] for key in ("name", "rows", "eval-rows", "truncated", "skipped")),
        )

    def _refuse(self, node: int, reason: str, *, fatal: bool) -> None:
        """A fault that would change the experiment stops its start, but not a run under way."""
        if fatal and not self._assembled:
            raise UserError(f"Refused node {node}: {reason}")
        log.warning("Refused node %d: %s", node, reason)
        self._refused_at[node] = time.monotonic()
