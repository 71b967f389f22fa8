"""Real machines: a node is a client, known by the name that its operator gave it."""

import time
from collections.abc import Callable, Mapping

from flwr.serverapp import Grid

from subspace_fl.common.console import log
from subspace_fl.common.errors import UserError
from subspace_fl.common.seeds import node_number
from subspace_fl.transport import envelope, wire
from subspace_fl.transport.clients import Clients
from subspace_fl.transport.masked_sum import MaskedSum
from subspace_fl.transport.messages import Briefing, Reply, Request, Total
from subspace_fl.transport.waiting import REMIND_EVERY, wait_for_nodes
from subspace_fl.transport.wire import About, Answer, Ask, Packet

ASK_AGAIN_AFTER = 60.0  # a refused node may have been restarted with its fault mended
SHORT_STEP_SECONDS = 120.0  # for the steps of a masked sum in which nothing is trained
POLL_SECONDS = 0.05


class Deployment(Clients):
    """Greets each node when it appears. A node takes part once it has answered."""

    def __init__(
        self, grid: Grid, briefing: Briefing, timeout: float, check_rank: Callable[[int], None]
    ) -> None:
        """`check_rank` raises UserError for a rank that the method cannot serve."""
        super().__init__({}, {})
        self._grid, self._briefing, self._timeout = grid, briefing, timeout
        self._check_rank = check_rank
        self._nodes: dict[int, int] = {}  # by client
        self._greetings: dict[str, int] = {}  # unanswered: message id -> node
        self._refused: dict[int, tuple[float, str]] = {}  # by node: when, and why
        self._first_refusal = float("inf")
        self._assembled = self._starting = False

    def assemble(self, wanted: int, *, resuming: bool) -> None:
        """Wait for enough nodes, and then for the other connected ones, which are only slower."""
        self._starting = not resuming
        started = reminded = time.monotonic()
        wait_for_nodes(lambda: self._unless_hopeless(wanted), wanted, self._timeout)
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
        packer = wire.Packer(self._briefing)
        asks = {self.names[k]: wire.pack(*packer.ask(request)) for k, request in requests.items()}
        packets = self._call(asks)
        return {
            k: wire.read_reply(
                wire.read_answer(packet := packets[self.names[k]]), packet.arrays, request
            )
            for k, request in requests.items()
        }

    def add_up(self, request: Request, chosen: list[int], size: int) -> Total:
        names = [self.names[client] for client in chosen]
        return MaskedSum(self._call, self._briefing, request, size).over(names)

    def announce(self, scores: dict[str, float]) -> None:
        packet = wire.pack(Ask(step="close", briefing=self._briefing, scores=scores))
        self._call({self.names[client]: packet for client in self._nodes})

    def _call(self, packets: Mapping[str, Packet]) -> dict[str, Packet]:
        """Send each named node its packet, and wait for the answers that come in time."""
        trains = any(packet.arrays for packet in packets.values())
        timeout = self._timeout if trains else min(self._timeout, SHORT_STEP_SECONDS)
        nodes = {name: self._nodes.get(node_number(name)) for name in packets}
        messages = {
            n: envelope.address(packets[n], node, timeout) for n, node in nodes.items() if node
        }
        pushed = (
            zip(self._grid.push_messages(messages.values()), messages, strict=True)
            if messages
            else ()
        )
        waiting = {key: name for key, name in pushed if key}  # a node that just left gets none
        answers = dict.fromkeys(packets, silence := wire.pack(Answer(failure=envelope.SILENT)))
        deadline = time.monotonic() + timeout
        while waiting and time.monotonic() < deadline:
            time.sleep(POLL_SECONDS)
            for message in self._grid.pull_messages(list(waiting)):
                # A dead node's reply does not bear its id, so go by the message that it answers.
                answers[waiting.pop(message.metadata.reply_to_message_id)] = envelope.open_reply(
                    message
                )
        for name in (name for name, answer in answers.items() if answer == silence):
            self._nodes.pop(node_number(name), None)  # no round waits for it until it greets again
        return answers

    def _unless_hopeless(self, wanted: int) -> list[int]:
        """The ready nodes. A start does not wait long for nodes that are there but refuse."""
        ready = self._take_attendance()
        overdue = time.monotonic() > self._first_refusal + ASK_AGAIN_AFTER
        if overdue and len(ready) + len(self._refused) >= wanted > len(ready):
            reasons = "".join(f"\n  {reason}" for _, reason in self._refused.values())
            raise UserError(
                f"Only {len(ready)} of the {wanted} nodes needed can take part:{reasons}"
            )
        return ready

    def _take_attendance(self) -> list[int]:
        online = set(self._grid.get_node_ids())
        for client, node in list(self._nodes.items()):
            if node not in online:
                log.warning("Node %s went offline.", self.names[client])
                del self._nodes[client]
        self._greetings = {key: node for key, node in self._greetings.items() if node in online}
        self._refused = {node: entry for node, entry in self._refused.items() if node in online}
        if self._greetings:
            for reply in self._grid.pull_messages(list(self._greetings)):
                if greeted := self._greetings.pop(reply.metadata.reply_to_message_id, None):
                    self._admit(greeted, wire.read_answer(envelope.open_reply(reply)))
        now = time.monotonic()
        resting = {
            node for node, (when, _) in self._refused.items() if now < when + ASK_AGAIN_AFTER
        }
        for node in online - resting - {*self._nodes.values(), *self._greetings.values()}:
            ask = Ask(step="greet", briefing=self._briefing, starting=self._starting)
            greeting = envelope.address(wire.pack(ask), node, self._timeout)
            self._greetings |= {key: node for key in self._grid.push_messages([greeting]) if key}
        return list(self._nodes)

    def _admit(self, node: int, answer: Answer) -> None:
        if (about := answer.about) is None:
            return self._refuse(node, answer.failure or "it gave no name", fatal=answer.fatal)
        if (client := node_number(about.name)) in self._nodes:
            twins = f"two nodes are named {about.name!r}. Give each its own name."
            return self._refuse(node, twins, fatal=True)
        try:
            self._check_rank(about.rank)
        except UserError as error:
            return self._refuse(node, f"{about.name} has rank {about.rank}. {error}", fatal=True)
        self._refused.pop(node, None)
        self._nodes[client], self.names[client], self.ranks[client] = node, about.name, about.rank
        self._least[client] = about.least
        log.info("Node %s is ready, with the roster %s.", about.name, about.roster)
        for relaxation in _relaxations(about):
            log.warning("Node %s %s.", about.name, relaxation)
            self.relaxations.add(f"{about.name} {relaxation}")
        return None

    def _refuse(self, node: int, reason: str, *, fatal: bool) -> None:
        """A fault that would change the experiment stops its start, but not a run under way."""
        if fatal and not self._assembled:
            raise UserError(f"Refused node {node}: {reason}")
        log.warning("Refused node %d: %s", node, reason)
        self._refused[node] = time.monotonic(), reason
        self._first_refusal = min(self._first_refusal, time.monotonic())


def _relaxations(about: About) -> list[str]:
    found = {
        "allows its updates to be sent unmasked": about.allows_unmasked,
        f"accepts sums over as few as {about.least} nodes": about.least < about.majority,
        "runs the code that is submitted": about.runs_submitted_code,
    }
    return [relaxation for relaxation, holds in found.items() if holds]
