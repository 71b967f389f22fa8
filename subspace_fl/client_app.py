"""The ClientApp: a message in, a reply out, and no row's text in an error.

It imports no model library until a message comes. A simulation loads this file while the
ServerApp's thread is importing Transformers, which two threads cannot do at once, and Ray waits.
"""

import importlib

from flwr.app import Context, Error, Message, RecordDict
from flwr.clientapp import ClientApp

from subspace_fl import node
from subspace_fl.console import log
from subspace_fl.errors import CLIENT_FAILED, DATA_CHANGED, UserError
from subspace_fl.flower.engine import is_simulation

app = ClientApp()


@app.train()
def train(message: Message, context: Context) -> Message:
    return _answer("train", message, context)


@app.evaluate()
def evaluate(message: Message, context: Context) -> Message:
    return _answer("evaluate", message, context)


@app.query()
def introduce(message: Message, context: Context) -> Message:
    return _answer("introduce", message, context)


@app.query("warm_up")
def warm_up(message: Message, context: Context) -> Message:
    """Lets a simulation's worker do its imports while the server does its own."""
    importlib.import_module("subspace_fl.client")
    return Message(RecordDict(), reply_to=message)


def _answer(work: str, message: Message, context: Context) -> Message:
    from subspace_fl.client import Client

    try:
        return Message(getattr(Client(message.content, context), work)(), reply_to=message)
    except Exception as error:
        if not is_simulation(context):
            log.error("Failed: %s", error, exc_info=not isinstance(error, UserError))
            reason = node.public_reason(error)
            if work == "introduce":  # after that, the server knows who is speaking
                reason = f"{context.node_config.get('name', 'unnamed')}: {reason}"
        elif isinstance(error, UserError):
            reason = str(error)
        else:
            raise
        code = DATA_CHANGED if isinstance(error, node.DataChangedError) else CLIENT_FAILED
        return Message(Error(code, reason), reply_to=message)
