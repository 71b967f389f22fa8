"""The engines between a server and its clients, on a Grid whose nodes are made up."""

import dense
import federation
import pytest
import torch
from flwr.app import Error, Message, RecordDict

from subspace_fl.common.errors import UserError
from subspace_fl.objective import Objective
from subspace_fl.strategies import FedAvg
from subspace_fl.transport import deployment, envelope, wire
from subspace_fl.transport.deployment import Deployment
from subspace_fl.transport.messages import NO_REPLY, Briefing, Reply, Request
from subspace_fl.transport.simulation import Simulation
from subspace_fl.transport.wire import About, Answer, Ask

BRIEFING = Briefing("0" * 32, {"rank": 2, "mu": 1.0, "pooled": False, "x": "1"}, 3, b"base", "code")
START, OTHER = dense.random_adapter(0), dense.random_adapter(1)


@pytest.fixture(autouse=True)
def no_waiting(monkeypatch):
    monkeypatch.setattr(deployment, "POLL_SECONDS", 0)


def answering(**fields):
    return lambda message: Message(envelope.wrap(wire.pack(Answer(**fields))), reply_to=message)


def node(name, **changes):
    about = {"name": name, "rank": 2, "roster": "A" * 39, "least": 2, "majority": 2}
    about |= {"allows_unmasked": False, "runs_submitted_code": False}
    return answering(about=About(**about | changes), metrics={name: 1})


def assembled(nodes, wanted, timeout=0.5):
    grid = federation.Grid(nodes)
    clients = Deployment(grid, BRIEFING, timeout, lambda rank: FedAvg().check_ranks([rank], 2))
    clients.assemble(wanted, resuming=False)
    return clients, grid


def ask_all(clients):
    replies = clients.exchange({client: Request(client, 1) for client in clients.present(1)})
    return {clients.names[client]: reply for client, reply in replies.items()}


@pytest.mark.parametrize(("evaluate", "adapters"), [(None, 1), (START, 1), (OTHER, 2)])
def test_a_request_and_its_reply_survive_the_wire(monkeypatch, evaluate, adapters):
    monkeypatch.setattr(envelope, "PIECE_BYTES", 100)
    request = Request(7, 3, START, Objective(mu=2), evaluate)
    packet = envelope.unwrap(envelope.wrap(wire.pack(*wire.Packer(BRIEFING).ask(request))))
    found = wire.read_request(ask := wire.read(Ask, packet), packet.arrays)
    assert repr(ask.briefing) == repr(BRIEFING)
    assert len(wire.load_arrays(packet.arrays)) == adapters * len(START)
    assert (found.client, found.round, found.objective) == (7, 3, Objective(mu=2))
    torch.testing.assert_close([found.train, found.evaluate], [START, evaluate])
    packet = wire.pack_reply(Reply(OTHER, {"a": float("inf")}, {"b": 2}))
    reply = wire.read_reply(wire.read_answer(packet), packet.arrays, request)
    assert (reply.metrics, reply.sums) == ({"a": float("inf")}, {"b": 2})
    torch.testing.assert_close(reply.trained, OTHER)
    assert "cannot be read" in wire.read_reply(Answer(), packet.arrays[:-1], request).failure


def test_a_dead_simulation_worker_ends_the_run_instead_of_biasing_it():
    grid = federation.Grid({5: lambda message: Message(Error(0, "actor died"), reply_to=message)})
    warming = dict.fromkeys(grid.push_messages([Message(RecordDict(), 5, "query")]), 5)
    with pytest.raises(UserError, match=r"(?s)actor died.*resume=true"):
        Simulation({0: "0"}, {}, grid, BRIEFING, warming).exchange({0: Request(0, 1)})


def test_a_client_is_its_name_whichever_node_bears_it():
    clients, grid = assembled({11: node("north"), 12: node("south")}, wanted=2)
    before = clients.present(2)
    grid.nodes = {12: grid.nodes[12], 13: node("north")}  # it restarted
    assert clients.present(2) == before
    assert {name: reply.metrics for name, reply in ask_all(clients).items()} == {
        name: {name: 1} for name in ("north", "south")
    }


def test_nodes_join_late_and_leave_at_any_moment(caplog):
    clients, grid = assembled({11: node("north")}, wanted=1)
    grid.nodes[12] = node("late")
    chosen = clients.present(2)
    del grid.nodes[11]
    assert len(clients.present(1)) == 1 and "north went offline" in caplog.text
    replies = clients.exchange({client: Request(client, 1) for client in chosen})
    assert {clients.names[k]: r.failure for k, r in replies.items()} == {
        "north": NO_REPLY.failure,
        "late": "",
    }
    with pytest.raises(UserError, match="Only 1 of the 2 nodes"):
        clients.present(2)


def test_a_hung_node_is_waited_for_once():
    clients, grid = assembled({11: node("north"), 12: node("south")}, wanted=2)
    grid.nodes[11] = lambda message: None
    assert ask_all(clients)["north"] == NO_REPLY
    assert [ask_all(clients).keys() for _ in range(3)] == [{"south"}] * 3
    grid.nodes[11] = node("north")
    assert ask_all(clients).keys() == {"north", "south"}


@pytest.mark.parametrize(
    ("second", "message"),
    [
        (node("north"), "two nodes are named 'north'"),
        (answering(failure="new data", fatal=True), "new data"),
        (node("small", rank=1), "small has rank 1. FedAvg needs one rank"),
    ],
)
def test_a_misfit_stops_the_start_but_not_a_run_under_way(second, message, caplog):
    with pytest.raises(UserError, match=message):
        assembled({11: node("north"), 12: second}, wanted=1)
    clients, grid = assembled({11: node("north")}, wanted=1)
    grid.nodes[12] = second
    assert [len(clients.present(1)) for _ in range(3)] == [1] * 3
    assert sum("Refused node 12" in line for line in caplog.messages) == 1  # it is left to rest


def test_a_start_does_not_wait_out_its_time_for_nodes_that_refuse(monkeypatch):
    monkeypatch.setattr(deployment, "ASK_AGAIN_AFTER", 0.1)
    with pytest.raises(UserError, match=r"(?s)can take part.*south: a b \[2J"):
        assembled({11: node("north"), 12: answering(failure="south: a\nb\x1b[2J")}, 2, timeout=60)


def test_what_operators_have_relaxed_is_said(caplog):
    lax = node("lax", majority=3, allows_unmasked=True, runs_submitted_code=True)
    clients, _ = assembled({11: lax, 12: node("strict", least=3, majority=3)}, wanted=2)
    assert len(clients.relaxations) == 3 and clients.fewest_in_a_sum == 3
    assert all(f"Node {relaxation}." in caplog.messages for relaxation in clients.relaxations)
