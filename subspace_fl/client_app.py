"""The ClientApp: a message in, a reply out, and no row's text in an error.

It imports no model library until a message comes. A simulation loads this file while the
ServerApp's thread is importing Transformers, which two threads cannot do at once, and Ray waits.
"""

from collections.abc import Callable
from functools import cache
from typing import TYPE_CHECKING

from flwr.app import ConfigRecord, Context, Error, Message, RecordDict
from flwr.clientapp import ClientApp

from subspace_fl.client import node
from subspace_fl.common.console import log
from subspace_fl.common.errors import UserError
from subspace_fl.transport.engine import is_simulation

if TYPE_CHECKING:
    from subspace_fl.client.host import Host

app = ClientApp()


@app.train()
def work(message: Message, context: Context) -> Message:
    from subspace_fl.transport import wire

    def answer() -> RecordDict:
        operator = None if is_simulation() else context.node_config
        client = _host().client_for(wire.read_briefing(message), operator)
        return wire.pack_reply(client.answer(wire.read_request(message)))

    return _reply(message, answer)


@app.query()
def introduce(message: Message, context: Context) -> Message:
    from subspace_fl.transport import wire

    def answer() -> RecordDict:
        starting = bool(message.content["asked"]["starting"])
        about = _host().introduce(
            wire.read_briefing(message), context.node_config, starting=starting
        )
        return RecordDict({"node": ConfigRecord(about)})

    # The server does not yet know who is speaking.
    return _reply(message, answer, f"{context.node_config.get('name', 'unnamed')}: ")


@app.query("warm_up")
def warm_up(message: Message, context: Context) -> Message:
    _host()
    return Message(RecordDict(), reply_to=message)


@cache
def _host() -> "Host":
    """This process's own: Flower gives a ClientApp no other place for what outlives a message."""
    from subspace_fl.client.host import Host

    return Host()


def _reply(message: Message, answer: Callable[[], RecordDict], speaker: str = "") -> Message:
    from subspace_fl.transport import wire

    try:
        return Message(answer(), reply_to=message)
    except Exception as error:
        if not is_simulation():
            log.error("Failed: %s", error, exc_info=not isinstance(error, UserError))
            reason = speaker + node.public_reason(error)
        elif isinstance(error, UserError):
            reason = str(error)
        else:
            raise
        code = wire.DATA_CHANGED if isinstance(error, node.DataChangedError) else wire.CLIENT_FAILED
        return Message(Error(code, reason), reply_to=message)
