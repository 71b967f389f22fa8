"""The ClientApp, for a simulation's workers and for operators who choose `flower-supernode`.

It imports no model library until a message comes. A simulation loads this file while the
ServerApp's thread is importing Transformers, which two threads cannot do at once, and Ray waits.
"""

from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

from flwr.app import ConfigRecord, Context, Message, RecordDict
from flwr.clientapp import ClientApp

from subspace_fl.common import paths
from subspace_fl.common.errors import OLD_KIT, UserError
from subspace_fl.config.run_config import parse
from subspace_fl.privacy.masking import Masker
from subspace_fl.runs.folder import RunFolder
from subspace_fl.transport import envelope, wire
from subspace_fl.transport.engine import is_simulation
from subspace_fl.transport.wire import Answer, Ask, Packet

if TYPE_CHECKING:
    from subspace_fl.client.host import Host

app = ClientApp()


@app.train()
def answer(message: Message, context: Context) -> Message:
    packet = envelope.unwrap(message.content)
    reply = _as_simulated_client(packet) if is_simulation() else _as_node(packet, context)
    return Message(envelope.wrap(reply), reply_to=message)


@app.query("warm_up")
def warm_up(message: Message, context: Context) -> Message:
    _host()
    return Message(RecordDict(), reply_to=message)


def _as_simulated_client(packet: Packet) -> Packet:
    ask = wire.read(Ask, packet)
    try:
        if ask.briefing.code != paths.code_digest():
            raise UserError("The client runs other code than the app that was submitted.")
        config = parse(ask.briefing.config)
        history = RunFolder(Path(config.output.output_dir)).history()
        client = _host().client_for(ask.briefing, config, history)
        return wire.pack_reply(client.answer(wire.read_request(ask, packet.arrays)))
    except UserError as error:
        return wire.pack(Answer(failure=str(error)))


def _as_node(packet: Packet, context: Context) -> Packet:
    """Each message has a new process here, so a sum's secrets wait in the SuperNode's memory."""
    from subspace_fl.client.node import Node

    if "home" not in context.node_config:
        return wire.pack(Answer(failure=f"{context.node_config.get('name', 'unnamed')}: {OLD_KIT}"))
    node = Node(Path(str(context.node_config["home"])), runs_submitted_code=True)
    if kept := context.state.config_records.pop("masker", None):
        node.masker = Masker.model_validate_json(str(kept["json"]))
    reply = node.answer(packet)
    if node.masker:
        context.state["masker"] = ConfigRecord({"json": node.masker.model_dump_json()})
    return reply


@cache
def _host() -> "Host":
    """This process's own: Flower gives a ClientApp no other place for what outlives a message."""
    from subspace_fl.client.host import Host

    return Host(simulated=True)
