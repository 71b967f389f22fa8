"""The parts of Flower's Grid that are the same for all of ours, and the one-process Grid."""

import time
from collections.abc import Iterable, Mapping
from itertools import count
from typing import Any

from flwr.app import Message, RecordDict
from flwr.serverapp import Grid
from flwr.supercore.task_identity import TaskIdentity

from subspace_fl.client_app import app
from subspace_fl.flower.engine import InProcessContext


class PollingGrid(Grid):
    """A subclass lists nodes, pushes and pulls."""

    poll_interval = 0.02
    _run: Any = None

    def set_run(self, run: Any) -> None:
        self._run = run

    @property
    def run(self) -> Any:
        return self._run

    def create_message(
        self,
        content: RecordDict,
        message_type: str,
        dst_node_id: int,
        group_id: str,
        ttl: float | None = None,
    ) -> Message:
        return Message(content, dst_node_id, message_type, ttl=ttl, group_id=group_id)

    def send_and_receive(
        self, messages: Iterable[Message], *, timeout: float | None = None
    ) -> list[Message]:
        waiting, replies = set(self.push_messages(messages)), []
        deadline = time.monotonic() + (float("inf") if timeout is None else timeout)
        while waiting:
            for reply in self.pull_messages(list(waiting)):
                waiting.discard(reply.metadata.reply_to_message_id)
                replies.append(reply)
            if not waiting or time.monotonic() > deadline:
                break
            time.sleep(self.poll_interval)
        return replies


def set_message_id(message: Message, message_id: str) -> None:
    message.metadata.__dict__["_message_id"] = message_id  # as Flower's own grids do


class InProcessGrid(PollingGrid):
    """One node, whose ClientApp runs in this process when its reply is pulled."""

    NODE_ID = 2

    def __init__(self) -> None:
        self._context = InProcessContext(1, self.NODE_ID, {}, RecordDict(), {})
        self._inbox: dict[str, Message] = {}
        self._pushed = 0
        # A Message reads these when it is made; Flower's engines set them.
        TaskIdentity.task_id = TaskIdentity.run_id = TaskIdentity.node_id = 1

    def get_node_ids(self) -> list[int]:
        return [self.NODE_ID]

    def push_messages(self, messages: Iterable[Message]) -> list[str]:
        ids = []
        for message in messages:
            self._pushed += 1
            ids.append(str(self._pushed))
            set_message_id(message, ids[-1])
            self._inbox[ids[-1]] = message
        return ids

    def pull_messages(self, message_ids: Iterable[str]) -> Iterable[Message]:
        return (app(self._inbox.pop(key), self._context) for key in sorted(message_ids, key=int))


class OneAtATime(PollingGrid):
    """A simulation's Grid, on which a message waits for any node that is free.

    Flower starts a worker for every two cores, and each one that gets a message loads a model. It
    reuses the worker that finished last, so no more of them get one than are busy at a time.
    """

    def __init__(self, engine: Grid, warming_up: Mapping[str, int]) -> None:
        self._engine = engine
        self._free: list[int] = []
        self._waiting: dict[str, Message] = {}
        # By the engine's message id: the node, and our id for the message.
        self._busy = {key: (node, "") for key, node in warming_up.items()}
        self._ids = map(str, count(1))

    def get_node_ids(self) -> Iterable[int]:
        return self._engine.get_node_ids()

    def push_messages(self, messages: Iterable[Message]) -> list[str]:
        new = {next(self._ids): message for message in messages}
        self._waiting |= new
        return list(new)

    def pull_messages(self, message_ids: Iterable[str]) -> Iterable[Message]:
        replies = []
        for reply in self._engine.pull_messages(list(self._busy)) if self._busy else ():
            node, key = self._busy.pop(reply.metadata.reply_to_message_id)
            self._free.append(node)
            if key:
                reply.metadata.__dict__["_reply_to_message_id"] = key
                replies.append(reply)
        while self._free and self._waiting:
            node, key = self._free.pop(), next(iter(self._waiting))
            message = self._waiting.pop(key)
            message.metadata.dst_node_id = node
            (pushed,) = self._engine.push_messages([message])
            self._busy[pushed] = node, key
        return replies
