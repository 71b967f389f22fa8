"""The engines between a server and its clients, on a Grid whose nodes are made up."""

import dense
import federation
import pytest
import torch
from flwr.app import ConfigRecord, Error, Message, RecordDict

from subspace_fl.common.errors import UserError
from subspace_fl.objective import Objective
from subspace_fl.transport import deployment, wire
from subspace_fl.transport.deployment import Deployment
from subspace_fl.transport.messages import NO_REPLY, Briefing, Reply, Request
from subspace_fl.transport.simulation import Simulation

BRIEFING = Briefing("run", {"rank": 2}, 3, b"base", "code")
START, OTHER = dense.random_adapter(0), dense.random_adapter(1)


@pytest.fixture(autouse=True)
def no_waiting(monkeypatch):
    monkeypatch.setattr(deployment, "POLL_SECONDS", 0)


def node(name, rank=2):
    def answer(message):
        if message.metadata.message_type == "query":
            counts = dict.fromkeys(("rows", "eval-rows", "truncated", "skipped"), 1)
            about = ConfigRecord({"name": name, "rank": rank, **counts})
            return Message(RecordDict({"node": about}), reply_to=message)
        return Message(wire.pack_reply(Reply(metrics={name: 1})), reply_to=message)

    return answer


def failing(code, reason):
    return lambda message: Message(Error(code, reason), reply_to=message)


def assembled(nodes, wanted):
    clients = Deployment(grid := federation.Grid(nodes), BRIEFING, timeout=0.5)
    clients.assemble(wanted, resuming=False)
    return clients, grid


def ask_all(clients):
    replies = clients.exchange({client: Request(client, 1) for client in clients.present(1)})
    return {clients.names[client]: reply for client, reply in replies.items()}


@pytest.mark.parametrize(("evaluate", "arrays"), [(None, 1), (START, 1), (OTHER, 2)])
def test_a_request_and_its_reply_survive_the_wire(evaluate, arrays):
    message = wire.Packer(BRIEFING).message(Request(7, 3, START, Objective(mu=2), evaluate), 5)
    found = wire.read_request(message)
    assert wire.read_briefing(message) == BRIEFING and len(message.content.array_records) == arrays
    assert (found.client, found.round, found.objective) == (7, 3, Objective(mu=2))
    torch.testing.assert_close([found.train, found.evaluate], [START, evaluate])
    reply = wire.read_reply(
        Message(wire.pack_reply(Reply(OTHER, {"a": 1}, {"b": 2.5})), reply_to=message)
    )
    assert (reply.metrics, reply.sums) == ({"a": 1}, {"b": 2.5})
    torch.testing.assert_close(reply.trained, OTHER)


@pytest.mark.parametrize("layout", ['{"x": [2, 2]}', '{"x": [-1]}', "[]", '{"x": "ab"}', "{"])
def test_a_layout_that_does_not_describe_its_array_is_refused(layout):
    content = wire.pack_reply(Reply(START))
    content["trained-layout"]["shapes"] = layout
    asked = wire.Packer(BRIEFING).greeting(5, True)
    assert "do not match" in wire.read_reply(Message(content, reply_to=asked)).failure


def test_a_dead_simulation_worker_ends_the_run_instead_of_biasing_it():
    grid = federation.Grid({5: failing(0, "actor died")})
    warming = dict.fromkeys(grid.push_messages([Message(RecordDict(), 5, "query")]), 5)
    with pytest.raises(UserError, match=r"(?s)actor died.*resume=true"):
        Simulation({0: "0"}, {}, grid, BRIEFING, warming).exchange({0: Request(0, 1)})


def test_a_client_is_its_name_whichever_node_bears_it():
    clients, grid = assembled({11: node("north"), 12: node("south", rank=1)}, wanted=2)
    before = {
        clients.names[client]: (client, clients.ranks[client]) for client in clients.present(2)
    }
    grid.nodes = {12: grid.nodes[12], 13: node("north")}  # it restarted
    assert {clients.names[k]: (k, clients.ranks[k]) for k in clients.present(2)} == before
    assert before["south"][1] == 1
    assert {name: reply.metrics for name, reply in ask_all(clients).items()} == {
        name: {name: 1} for name in ("north", "south")
    }


def test_nodes_join_late_fall_silent_and_leave(caplog):
    clients, grid = assembled({11: node("north")}, wanted=1)
    grid.nodes[12] = node("late")
    assert len(clients.present(2)) == 2
    grid.nodes[11] = lambda message: None
    assert ask_all(clients)["north"] == NO_REPLY
    del grid.nodes[11]
    assert ask_all(clients).keys() == {"late"} and "north went offline" in caplog.text
    with pytest.raises(UserError, match="Only 1 of the 2 nodes"):
        clients.present(2)


@pytest.mark.parametrize(
    ("second", "message"),
    [(node("north"), "two nodes are named 'north'"), (failing(wire.DATA_CHANGED, "new"), "new")],
)
def test_a_twin_or_changed_data_stops_the_start_but_not_a_run_under_way(second, message, caplog):
    with pytest.raises(UserError, match=message):
        assembled({11: node("north"), 12: second}, wanted=1)
    clients, grid = assembled({11: node("north")}, wanted=1)
    grid.nodes[12] = second
    assert [len(clients.present(1)) for _ in range(3)] == [1] * 3
    assert sum("Refused node 12" in line for line in caplog.messages) == 1  # it is left to rest


def test_what_a_refused_node_says_reaches_the_log_as_one_plain_line(caplog):
    assembled({11: node("north"), 12: failing(wire.CLIENT_FAILED, "a\nb\x1b[2J")}, wanted=1)
    assert "Refused node 12: a b [2J" in caplog.messages
