"""Requests and replies as Flower's messages, and back.

An adapter travels as one flat array and a layout, because Flower pays a round trip for each array.
"""

import json
import math
from typing import Any

import torch
from flwr.app import ConfigRecord, Error, Message, MessageType, MetricRecord, RecordDict
from flwr.common.constant import ErrorCode

from subspace_fl.model.adapter import Adapter
from subspace_fl.objective import Objective
from subspace_fl.transport.messages import NO_REPLY, Briefing, Reply, Request
from subspace_fl.transport.records import from_record, to_record

CLIENT_FAILED, DATA_CHANGED = 100, 101  # the codes of our error replies, clear of Flower's own
NEVER = 365 * 24 * 3600.0
_REASONS = {
    ErrorCode.NODE_UNAVAILABLE: "the node went offline",
    ErrorCode.CLIENT_APP_CRASHED: "its process died, perhaps killed for lack of memory",
    ErrorCode.MESSAGE_UNAVAILABLE: NO_REPLY.failure,
    ErrorCode.REPLY_MESSAGE_UNAVAILABLE: NO_REPLY.failure,
}


class Packer:
    """Makes the messages of one exchange, most of which share their arrays."""

    def __init__(self, briefing: Briefing, timeout: float = NEVER) -> None:
        self._briefing = ConfigRecord(vars(briefing) | {"config": json.dumps(briefing.config)})
        self._timeout = timeout
        self._flat: dict[tuple[str, int], RecordDict] = {}

    def greeting(self, node: int, starting: bool) -> Message:
        content = {"briefing": self._briefing, "asked": ConfigRecord({"starting": starting})}
        return Message(RecordDict({**content}), node, MessageType.QUERY, ttl=self._timeout)

    def message(self, request: Request, node: int) -> Message:
        asked = {"client": request.client, "round": request.round, **request.objective.to_config()}
        content = RecordDict({"briefing": self._briefing})
        for work, adapter in (("train", request.train), ("evaluate", request.evaluate)):
            if adapter is not None:
                asked[work] = key = "train" if adapter is request.train else work  # sent once
                if (key, id(adapter)) not in self._flat:
                    self._flat[key, id(adapter)] = flatten(adapter, key)
                content.update(self._flat[key, id(adapter)])
        content["asked"] = ConfigRecord(asked)
        return Message(content, node, MessageType.TRAIN, ttl=self._timeout)


def read_briefing(message: Message) -> Briefing:
    fields: dict[str, Any] = dict(message.content.config_records["briefing"])
    return Briefing(**fields | {"config": json.loads(fields["config"])})


def read_request(message: Message) -> Request:
    asked: dict[str, Any] = dict(message.content.config_records["asked"])
    train, evaluate = (
        unflatten(message.content, asked[work]) if work in asked else None
        for work in ("train", "evaluate")
    )
    return Request(asked["client"], asked["round"], train, Objective.from_config(asked), evaluate)


def pack_reply(reply: Reply) -> RecordDict:
    content = flatten(reply.trained, "trained") if reply.trained else RecordDict()
    content.update(metrics=MetricRecord({**reply.metrics}), sums=MetricRecord({**reply.sums}))
    return content


def read_reply(message: Message) -> Reply:
    """Whatever a node sent. The server's screening judges the values."""
    if message.has_error():
        return Reply(failure=reason_of(message.error))
    content = message.content
    try:
        trained = unflatten(content, "trained") if content.array_records else {}
    except ValueError:
        return Reply(failure="its arrays do not match their layout")
    metrics, sums = (numbers_in(content.metric_records.get(k, {})) for k in ("metrics", "sums"))
    return Reply(trained, metrics, sums)


def numbers_in(record: Any) -> dict[str, float]:
    return {key: value for key, value in record.items() if not isinstance(value, list)}


def reason_of(error: Error) -> str:
    """One printable line, whatever a node sent."""
    reason = _REASONS.get(error.code) or error.reason or f"error {error.code}"
    return "".join(char if char.isprintable() else " " for char in reason[-500:])


def flatten(adapter: Adapter, key: str) -> RecordDict:
    layout = json.dumps({name: tensor.shape for name, tensor in adapter.items()})
    flat = torch.cat([tensor.flatten() for tensor in adapter.values()])
    return RecordDict(
        {key: to_record({"values": flat}), f"{key}-layout": ConfigRecord({"shapes": layout})}
    )


def unflatten(content: RecordDict, key: str) -> Adapter:
    """Raises ValueError if the layout does not describe the array."""
    try:
        shapes = json.loads(str(content[f"{key}-layout"]["shapes"]))
        flat = from_record(content.array_records[key])["values"]
        parts = flat.split([math.prod(shape) for shape in shapes.values()])
        return {name: part.view(shapes[name]) for name, part in zip(shapes, parts, strict=True)}
    except (LookupError, TypeError, AttributeError, RuntimeError, EOFError) as error:
        raise ValueError("The arrays do not match their layout.") from error
