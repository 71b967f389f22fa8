"""Driving a strategy by hand, with made-up clients."""

from types import SimpleNamespace

from flwr.app import ConfigRecord, Message, MetricRecord, RecordDict

from subspace_fl.adapter import is_trained
from subspace_fl.flower.grids import InProcessGrid
from subspace_fl.flower.records import from_record, to_record


def ask(strategy, adapter, clients, server_round=1):
    InProcessGrid()  # gives messages their task identity
    grid = SimpleNamespace(get_node_ids=lambda: range(clients))
    return strategy.configure_train(server_round, to_record(adapter), ConfigRecord(), grid)


def sent_in(message):
    return from_record(message.content["arrays"])


def reply(message, adapter, rows, **metrics):
    trained = message.content["config"]["trained-factors"]
    arrays = to_record({name: t for name, t in adapter.items() if is_trained(name, trained)})
    content = {"arrays": arrays, "metrics": MetricRecord({"num-examples": rows, **metrics})}
    return Message(RecordDict(content), reply_to=message)
