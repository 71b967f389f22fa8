"""In a deployment a node is a client, known by the name that its operator gave it."""

import time
from collections.abc import Mapping
from typing import Any

from flwr.app import Message, MessageType
from flwr.serverapp import Grid

from subspace_fl.console import log
from subspace_fl.errors import DATA_CHANGED, UserError
from subspace_fl.flower.clients import Clients, reason_of
from subspace_fl.flower.waiting import REMIND_EVERY, wait_for_nodes
from subspace_fl.seeds import derive_seed

ASK_AGAIN_AFTER = 60.0  # a refused node may have been restarted with its fault mended


class DeployedClients(Clients):
    """Greets each node when it appears. A node takes part once it has answered."""

    poll_interval = 0.25

    def __init__(self, engine: Grid, briefing: Mapping[str, Any], timeout: float) -> None:
        super().__init__(engine, briefing)
        self.timeout = timeout
        self._nodes: dict[int, int] = {}  # by client
        self._greetings: dict[str, int] = {}  # unanswered: message id -> node
        self._refused_at: dict[int, float] = {}
        self._assembled = self._starting = False

    def assemble(self, wanted: int, *, resuming: bool) -> None:
        """Wait for enough nodes, and then for the other connected ones, which are only slower."""
        self._starting = not resuming
        started = reminded = time.monotonic()
        wait_for_nodes(self, wanted, self.timeout)
        while self._greetings and time.monotonic() < started + self.timeout:
            if time.monotonic() > reminded + REMIND_EVERY:
                reminded = time.monotonic()
                log.info("Waiting for %d more nodes to read their data.", len(self._greetings))
            time.sleep(self.poll_interval)
            self.get_node_ids()
        self._assembled, self._starting = True, False

    def get_node_ids(self) -> list[int]:
        online = set(self.engine.get_node_ids())
        for client, node in list(self._nodes.items()):
            if node not in online:
                log.warning("Node %s went offline.", self.names[client])
                del self._nodes[client]
        self._greetings = {key: node for key, node in self._greetings.items() if node in online}
        if self._greetings:
            for reply in self.engine.pull_messages(list(self._greetings)):
                if greeted := self._greetings.pop(reply.metadata.reply_to_message_id, None):
                    self._admit(greeted, reply)
        now = time.monotonic()
        resting = {node for node, when in self._refused_at.items() if now < when + ASK_AGAIN_AFTER}
        for node in online - resting - {*self._nodes.values(), *self._greetings.values()}:
            greeting = self._brief(node, MessageType.QUERY, {"starting": self._starting}, {})
            self._greetings |= {key: node for key in self.engine.push_messages([greeting]) if key}
        return list(self._nodes)

    def node_of(self, client: int) -> int:
        return self._nodes[client]

    def _admit(self, node: int, reply: Message) -> None:
        if reply.has_error():
            self._refuse(node, reason_of(reply.error), fatal=reply.error.code == DATA_CHANGED)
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
