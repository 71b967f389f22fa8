"""Driving a Flower strategy by hand, with made-up clients."""

from types import SimpleNamespace

from flwr.app import ConfigRecord, Context, Message, MetricRecord, RecordDict
from flwr.supercore.task_identity import TaskIdentity

from subspace_fl.model.adapter import is_trained
from subspace_fl.transport.records import from_record, to_record

# A Message reads these when it is made; Flower's engines set them.
TaskIdentity.task_id = TaskIdentity.run_id = TaskIdentity.node_id = 1


def context(**node_config):
    return Context(1, 2, node_config, RecordDict(), {})


def ask(strategy, adapter, clients, server_round=1):
    grid = SimpleNamespace(get_node_ids=lambda: range(clients))
    return strategy.configure_train(server_round, to_record(adapter), ConfigRecord(), grid)


def sent_in(message):
    return from_record(message.content["arrays"])


def reply(message, adapter, rows, **metrics):
    trained = message.content["config"]["trained-factors"]
    arrays = to_record({name: t for name, t in adapter.items() if is_trained(name, trained)})
    content = {"arrays": arrays, "metrics": MetricRecord({"num-examples": rows, **metrics})}
    return Message(RecordDict(content), reply_to=message)


def aggregate(strategy, replies, server_round=1):
    arrays, metrics = strategy.aggregate_train(server_round, replies)
    return SimpleNamespace(adapter=from_record(arrays), metrics=metrics)


class Grid:
    """Nodes that are functions from a message to its reply, or to None while they are silent."""

    def __init__(self, nodes):
        self.nodes, self.sent = nodes, {}

    def get_node_ids(self):
        return list(self.nodes)

    def push_messages(self, messages):
        keys = []
        for message in messages:
            keys.append(str(len(self.sent)))
            message.metadata.__dict__["_message_id"] = keys[-1]  # as Flower's own grids do
            self.sent[keys[-1]] = message
        return keys

    def pull_messages(self, keys):
        asked = [self.sent[key] for key in keys]
        replies = (
            self.nodes[m.metadata.dst_node_id](m)
            for m in asked
            if m.metadata.dst_node_id in self.nodes
        )
        return [reply for reply in replies if reply]

    def send_and_receive(self, messages, timeout=None):
        return self.pull_messages(self.push_messages(messages))
