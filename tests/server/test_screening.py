"""No bad reply reaches the global adapter, and no good one is turned away."""

import math

import dense
import federation
import pytest
import tiny
import torch
from flwr.app import Array, Error, Message

from subspace_fl.common.errors import UserError
from subspace_fl.strategies import SubspaceReg
from subspace_fl.training import loop

START = dense.random_adapter(0)
GOOD = [dense.nudged(START, 0.01, seed) for seed in range(4)]
B = dense.names(0)[0]


def changed(**parts):
    return lambda message: federation.reply(message, GOOD[3] | parts, 5)


def garbled(message):
    reply = federation.reply(message, GOOD[3], 5)
    reply.content["arrays"][B] = Array("float32", (12, 3), "numpy.ndarray", b"junk")
    return reply


FAULTS = {
    "NaN or infinity in base_model": changed(**{B: START[B] * math.nan}),
    "NaN or infinity in base_model.model.classifier": changed(
        **{dense.HEAD: START[dense.HEAD] / 0}
    ),
    "wrong shape": changed(**{B: START[B].T}),
    "unknown array": changed(extra=torch.ones(1)),
    "is missing": lambda m: federation.reply(m, {n: t for n, t in GOOD[3].items() if n != B}, 5),
    "cannot be read": garbled,
    "zero or less": lambda m: federation.reply(m, GOOD[3], 0),
    "count of rows": lambda m: federation.reply(m, GOOD[3], -4),
    "loss or counts": lambda m: federation.reply(m, GOOD[3], math.inf),
    "answered round 7": lambda m: federation.reply(m, GOOD[3], 5, **{"server-round": 7}),
    "diverged": changed(**{B: START[B] + 3}),
    "times the median": changed(**{dense.HEAD: START[dense.HEAD] + 1}),
    "disk on fire": lambda m: Message(Error(2, "disk on fire"), reply_to=m),
    "no reply in time": lambda m: None,
}


@pytest.mark.parametrize("reason", FAULTS)
def test_a_bad_reply_is_dropped_and_leaves_no_trace(reason, caplog):
    strategy = SubspaceReg()
    *messages, last = federation.ask(strategy, START, 4)
    good = [federation.reply(m, adapter, 5) for m, adapter in zip(messages, GOOD, strict=False)]
    outcome = federation.aggregate(strategy, filter(None, [*good, FAULTS[reason](last)]))
    (said,) = caplog.messages
    assert "dropped node 3" in said and reason in said
    torch.testing.assert_close(
        outcome.adapter, federation.aggregate(strategy, good).adapter, rtol=0, atol=0
    )


@pytest.mark.parametrize(("size", "dropped"), [(0.1, []), (5, [2])])
def test_a_client_that_still_learns_is_kept_beside_those_that_fit_already(size, dropped, caplog):
    strategy = SubspaceReg()
    clients = zip(
        federation.ask(strategy, START, 3), (1e-6, 1e-6, size), (1e-7, 1e-5, 0.8), strict=True
    )
    replies = [
        federation.reply(message, dense.nudged(START, move, 1), 10, train_loss=loss)
        for message, move, loss in clients
    ]
    federation.aggregate(strategy, replies)
    assert [record.args[1] for record in caplog.records] == dropped


def test_uniform_weighting_ignores_row_counts():
    strategy = SubspaceReg(weighting="uniform")
    messages = federation.ask(strategy, START, 2)
    replies = [
        federation.reply(m, a, rows) for m, a, rows in zip(messages, GOOD, (1, 99), strict=False)
    ]
    head = federation.aggregate(strategy, replies).adapter[dense.HEAD]
    torch.testing.assert_close(head, (GOOD[0][dense.HEAD] + GOOD[1][dense.HEAD]) / 2)


@pytest.mark.parametrize("sizes", [(3, 4, 5, 1500), (2, 400, 500)])
def test_an_honest_client_of_very_different_size_is_kept(run, tmp_path, sizes):
    (sites := tmp_path / "sites").mkdir()
    for seed, size in enumerate(sizes, 2):
        tiny.write_jsonl(sites / f"site{seed}.jsonl", tiny.rows("classification", size, seed))
    metrics = run(data=str(sites), partitioner="files").metrics()
    assert [len(row["clients"]) for row in metrics[1:]] == [len(sizes)] * 2


@pytest.fixture
def poison(monkeypatch):
    """Make every nth local training return NaNs."""

    def install(every):
        calls, train = iter(range(1, 1000)), loop.train

        def poisoned(*arguments):
            trained, metrics = train(*arguments)
            spoil = math.nan if next(calls) % every == 0 else 1
            return {name: tensor * spoil for name, tensor in trained.items()}, metrics

        monkeypatch.setattr(loop, "train", poisoned)

    return install


def test_the_log_and_the_metrics_say_who_was_dropped(run, poison, caplog):
    poison(every=3)
    last = run().metrics()[-1]
    assert last["clients"] == ["0", "1"] and "NaN" in last["dropped"]["2"]
    assert "round 2: dropped 2: NaN" in caplog.text


@pytest.mark.parametrize(("every", "least"), [(1, 0), (3, 3)])
def test_too_few_replies_fail_the_run(run, poison, every, least):
    poison(every)
    with pytest.raises(UserError, match=r"(?s)3 times in a row.*NaN"):
        run(min_replies=least)
