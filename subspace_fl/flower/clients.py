"""A Grid whose nodes are the run's clients, with ids that are the same in every run.

It stands between the strategy and the engine's Grid: it finds the real node for a client, says
which client is meant, and flattens adapters for the wire.
"""

from abc import abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from itertools import cycle
from typing import Any

from flwr.app import ConfigRecord, Error, Message, RecordDict
from flwr.common.constant import ErrorCode
from flwr.serverapp import Grid

from subspace_fl.errors import CLIENT_FAILED, UserError
from subspace_fl.flower import wire
from subspace_fl.flower.grids import PollingGrid, set_message_id
from subspace_fl.flower.records import from_record, to_record
from subspace_fl.flower.waiting import wait_for_nodes

_REASONS = {
    ErrorCode.NODE_UNAVAILABLE: "the node went offline",
    ErrorCode.CLIENT_APP_CRASHED: "its process died, perhaps killed for lack of memory",
    ErrorCode.MESSAGE_UNAVAILABLE: "no reply in time",
    ErrorCode.REPLY_MESSAGE_UNAVAILABLE: "no reply in time",
}
NEVER = 365 * 24 * 3600.0


class Clients(PollingGrid):
    """`briefing` goes to the client with every message."""

    timeout: float = NEVER

    def __init__(self, engine: Grid, briefing: Mapping[str, Any]) -> None:
        self.engine = engine
        self.names: dict[int, str] = {}
        self.ranks: dict[int, int] = {}
        self._briefing = briefing
        self._in_flight: dict[str, Message] = {}

    @abstractmethod
    def node_of(self, client: int) -> int: ...

    def exchange(self, messages: Iterable[Message]) -> list[Message]:
        """Send, and wait for the replies that come in time."""
        try:
            return self.send_and_receive(messages, timeout=self.timeout)
        finally:
            self._in_flight.clear()

    def push_messages(self, messages: Iterable[Message]) -> list[str]:
        originals, routed = list(messages), []
        flat: dict[tuple[str, int], RecordDict] = {}  # most messages of a round share their arrays
        for message in originals:
            client, records = message.metadata.dst_node_id, RecordDict()
            for key, arrays in message.content.array_records.items():
                if (key, id(arrays)) not in flat:
                    flat[key, id(arrays)] = wire.flatten(from_record(arrays), key)
                records.update(flat[key, id(arrays)])
            config = {**message.content.config_records["config"], "client": client}
            kind = message.metadata.message_type
            routed.append(self._brief(self.node_of(client), kind, config, records))
        pushed = zip(self.engine.push_messages(routed), originals, strict=True) if routed else []
        for message_id, message in pushed:
            if message_id:  # a node that has just left gets none, and so counts as silent
                set_message_id(message, message_id)
                self._in_flight[message_id] = message
        return [m.metadata.message_id for m in originals if m.metadata.message_id]

    def pull_messages(self, message_ids: Iterable[str]) -> Iterable[Message]:
        for reply in self.engine.pull_messages(message_ids):
            # A dead node's reply does not bear its id, so go by the message that it answers.
            if original := self._in_flight.pop(reply.metadata.reply_to_message_id, None):
                yield Message(self._translate(reply), reply_to=original)

    def _brief(
        self, node: int, kind: str, config: Mapping[str, Any], records: Mapping[str, Any]
    ) -> Message:
        content = RecordDict({**records, "config": ConfigRecord({**config, **self._briefing})})
        return Message(content, node, kind, ttl=self.timeout)

    def _translate(self, reply: Message) -> RecordDict | Error:
        if reply.has_error():
            return Error(reply.error.code, reason_of(reply.error))
        content = RecordDict({**reply.content.metric_records})
        if reply.content.array_records:
            try:
                content["arrays"] = to_record(wire.unflatten(reply.content))
            except ValueError:
                return Error(CLIENT_FAILED, "its arrays do not match their layout")
        return content


class SimulatedClients(Clients):
    """Client k is partition k, on whichever node is next."""

    def __init__(
        self,
        engine: Grid,
        briefing: Mapping[str, Any],
        names: Mapping[int, str],
        ranks: Sequence[int],
    ) -> None:
        super().__init__(engine, briefing)
        self.names.update(names)
        self.ranks.update({client: ranks[client % len(ranks)] for client in names if ranks})
        self._nodes = cycle(sorted(wait_for_nodes(engine, 1, timeout=600)))

    def get_node_ids(self) -> list[int]:
        return list(self.names)

    def node_of(self, client: int) -> int:
        return next(self._nodes)

    def _translate(self, reply: Message) -> RecordDict | Error:
        # Dropping a failed client would bias the run, and Ray does not replace a dead worker.
        if reply.has_error() and reply.error.code == CLIENT_FAILED:
            raise UserError(reply.error.reason)
        if reply.has_error():
            raise UserError(
                f"A simulated client failed: {reply.error.reason!s:.1500}\nIf memory ran out, use "
                "fewer nodes or a lower max-tokens-per-pass. resume=true goes on from the "
                "last round."
            )
        return super()._translate(reply)


def reason_of(error: Error) -> str:
    """One printable line, whatever a node sent."""
    reason = _REASONS.get(error.code) or error.reason or f"error {error.code}"
    return "".join(char if char.isprintable() else " " for char in reason[-500:])
