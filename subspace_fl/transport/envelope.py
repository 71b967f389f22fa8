"""A packet in a Flower message, and out again."""

from flwr.app import ConfigRecord, Message, MessageType, RecordDict
from flwr.common.constant import ErrorCode

from subspace_fl.common.errors import Refusal
from subspace_fl.transport.messages import NO_REPLY
from subspace_fl.transport.wire import Answer, Packet, pack

PIECE_BYTES = 2**22  # Flower carries each record in a call of its own, several at a time
NEVER = 365 * 24 * 3600.0
SILENT = NO_REPLY.failure
_REASONS = {
    ErrorCode.NODE_UNAVAILABLE: "the node went offline",
    ErrorCode.CLIENT_APP_CRASHED: "its process died, perhaps killed for lack of memory",
    ErrorCode.MESSAGE_UNAVAILABLE: SILENT,
    ErrorCode.REPLY_MESSAGE_UNAVAILABLE: SILENT,
}


def wrap(packet: Packet) -> RecordDict:
    content = RecordDict({"values": ConfigRecord({"bytes": packet.values})})
    for number, start in enumerate(range(0, len(packet.arrays), PIECE_BYTES)):
        content[str(number)] = ConfigRecord({"bytes": packet.arrays[start : start + PIECE_BYTES]})
    return content


def address(packet: Packet, node: int, timeout: float = NEVER) -> Message:
    return Message(wrap(packet), node, MessageType.TRAIN, ttl=timeout)


def unwrap(content: RecordDict, most_bytes: float = float("inf")) -> Packet:
    names = ["values", *map(str, range(len(content) - 1))]
    found = [content.config_records.get(name, ConfigRecord()).get("bytes") for name in names]
    pieces = [piece for piece in found if isinstance(piece, bytes)]
    if len(pieces) < len(found):
        raise Refusal("a message is not one of subspace-fl 0.3 or later")
    if sum(map(len, pieces)) > most_bytes:
        raise Refusal(f"a message takes over the {most_bytes:,.0f} bytes that its policy allows")
    return Packet(pieces[0], b"".join(pieces[1:]))


def open_reply(message: Message) -> Packet:
    """Flower's own errors become answers that are failures."""
    try:
        if not message.has_error():
            return unwrap(message.content)
        error = message.error
        return pack(
            Answer(failure=_REASONS.get(error.code) or error.reason or f"error {error.code}")
        )
    except Refusal as error:
        return pack(Answer(failure=str(error)))
