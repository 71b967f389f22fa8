"""The contract that every method keeps. A new file in `strategies/` is tested by being there."""

import dense
import federation
import numpy as np
import pytest
import tiny
import torch
from flwr.serverapp.strategy import FedAvg as FlowerFedAvg

from subspace_fl.common.errors import UserError
from subspace_fl.config.keys import Rules
from subspace_fl.model.adapter import is_trained
from subspace_fl.server.steps import sample
from subspace_fl.strategies import (
    FedAdam,
    FedAvg,
    SubspaceReg,
    SVDRedistribute,
    strategy_class,
    strategy_names,
)
from subspace_fl.transport.records import from_record

P = (0.25, 0.75)
ETA = FedAdam.eta
START = dense.random_adapter(0)


def mean(values):
    return P[0] * values[0] + P[1] * values[1]


def averaged(bs, as_, *_):
    return mean(bs), mean(as_)


def split_svd(power):
    def rule(bs, as_, *_):
        u, s, vt = dense.truncated_svd(mean([b @ a for b, a in zip(bs, as_, strict=True)]), 3)
        return u * s**power, s[:, None] ** (1 - power) * vt

    return rule


def rotated(bs, as_, b_g, a_g, server_round):
    turns = []
    for b, a in zip(bs, as_, strict=True):
        u, _, vt = np.linalg.svd(a @ a_g.T if server_round % 2 else b.T @ b_g)
        best = u @ np.diag([1, 1, np.linalg.det(u @ vt)]) @ vt
        u, _, vt = np.linalg.svd((np.eye(3) + best) / 2)
        turns.append(u @ vt)
    return mean([b @ r for b, r in zip(bs, turns, strict=True)]), mean(
        [r.T @ a for a, r in zip(as_, turns, strict=True)]
    )


def first_adam_step(bs, as_, b_g, a_g, _):
    steps = ((x, mean(xs) - x) for x, xs in ((b_g, bs), (a_g, as_)))
    return [x + ETA * 0.1 * d / (np.sqrt(0.99e-6 + 0.01 * d**2) + 1e-3) for x, d in steps]


# name: (what trains in odd and in even rounds, the server's rule)
RULES = {
    "subspace-reg": (("ab", "ab"), split_svd(0)),
    "svd-redistribute": (("ab", "ab"), split_svd(0.5)),
    "flexlora": (("ab", "ab"), split_svd(1)),
    "fedsvd": (("b", "b"), split_svd(1)),
    "fedavg": (("ab", "ab"), averaged),
    "fedprox": (("ab", "ab"), averaged),
    "ffa-lora": (("b", "b"), averaged),
    "rolora": (("b", "a"), averaged),
    "fedrot-lora": (("ab", "ab"), rotated),
    "fedadam": (("ab", "ab"), first_adam_step),
}
every_method = pytest.mark.parametrize("name", strategy_names())


@every_method
@pytest.mark.parametrize("server_round", [1, 2])
def test_two_clients_against_the_dense_formula(name, server_round):
    schedule, rule = RULES[name]
    trained, strategy = schedule[server_round - 1], strategy_class(name)()
    messages = federation.ask(strategy, START, 2, server_round)
    clients = [
        {
            n: t if is_trained(n, trained) else START[n]
            for n, t in dense.nudged(START, 0.5, seed).items()
        }
        for seed in (1, 2)
    ]
    replies = [
        federation.reply(m, c, rows) for m, c, rows in zip(messages, clients, (10, 30), strict=True)
    ]
    outcome = federation.aggregate(strategy, reversed(replies), server_round)

    assert messages[0].content["config"]["trained-factors"] == trained
    torch.testing.assert_close(outcome.adapter[dense.HEAD], mean([c[dense.HEAD] for c in clients]))
    for layer, (b, a) in enumerate(dense.factors(outcome.adapter)):
        bs, as_ = zip(*(dense.factors(client)[layer] for client in clients), strict=True)
        expected_b, expected_a = rule(bs, as_, *dense.factors(START)[layer], server_round)
        signs = np.sign((b * expected_b).sum(0))
        np.testing.assert_allclose(b, expected_b * signs, atol=1e-4)
        np.testing.assert_allclose(a, expected_a * signs[:, None], atol=1e-4)
    numbers = {"a": 3 * 32, "b": 3 * 31}
    assert outcome.metrics["bytes_up"] == 2 * 4 * (10 + sum(numbers[factor] for factor in trained))
    assert outcome.metrics["bytes_down"] == 2 * 4 * (10 + sum(numbers.values()))


@every_method
@pytest.mark.parametrize("task", tiny.TASKS)
def test_each_task_learns(run, name, task):
    # On a random model's features, a fitted head would learn so few rows by heart.
    keys = {"classifier": "skew-aware", "learning_rate": 5e-3, "dirichlet_beta": 5}
    metrics = run(task, strategy=name, num_server_rounds=4, **keys).metrics()
    # A regression starts at the mean, which so few rows can hardly beat.
    key, first = ("train_loss", 1) if task == "regression" else ("loss", 0)
    assert metrics[-1][key] < metrics[first][key]
    assert all(row["client_drift"] > 0 and not row["dropped"] for row in metrics[1:])


@every_method
def test_resuming_equals_not_stopping(run, name):
    keys = {"strategy": name, "fraction_train": 0.67, "lora_dropout": 0.1}
    whole = run(name="whole", num_server_rounds=3, **keys)
    run(name="parts", num_server_rounds=1, **keys)
    parts = run(name="parts", num_server_rounds=3, resume=True, **keys)
    assert parts.metrics_path.read_text() == whole.metrics_path.read_text()
    weights = [
        (folder.adapter_path / "adapter_model.safetensors").read_bytes()
        for folder in (whole, parts)
    ]
    assert weights[0] == weights[1]


def test_fedavg_equals_flowers_own():
    strategy = FedAvg()
    messages = federation.ask(strategy, START, 3)
    replies = [
        federation.reply(m, dense.nudged(START, 1, n), rows=7 * n + 1)
        for n, m in enumerate(messages)
    ]
    ours, flowers = (s.aggregate_train(1, replies)[0] for s in (strategy, FlowerFedAvg()))
    torch.testing.assert_close(from_record(ours), from_record(flowers))


@pytest.mark.parametrize("name", ["subspace-reg", "flexlora"])
def test_mixed_ranks_against_the_dense_formula(name):
    strategy = strategy_class(name)(ranks={0: 1}, lora_alpha=6)
    messages = federation.ask(strategy, START, 2)
    small = federation.sent_in(messages[0])
    for (b, a), (b_g, a_g) in zip(dense.factors(small), dense.factors(START), strict=True):
        np.testing.assert_allclose(6 / 1 * b @ a, 6 / 3 * b_g[:, :1] @ a_g[:1], atol=1e-5)
    clients = [dense.nudged(small, 0.2, 1), dense.nudged(START, 0.2, 2)]
    replies = [
        federation.reply(m, c, rows) for m, c, rows in zip(messages, clients, (1, 3), strict=True)
    ]
    for layer, (b, a) in enumerate(dense.factors(federation.aggregate(strategy, replies).adapter)):
        updates = [
            6 / len(a_k) * b_k @ a_k for b_k, a_k in (dense.factors(c)[layer] for c in clients)
        ]
        u, s, vt = dense.truncated_svd(mean(updates), 3)
        np.testing.assert_allclose(6 / 3 * b @ a, u * s @ vt, atol=1e-4)


@pytest.mark.parametrize("name", ["subspace-reg", "flexlora"])
def test_mixed_ranks_run_and_send_less(run, name):
    mixed = run(name="mixed", strategy=name, rank=4, client_ranks="1,2,4", evaluation="federated")
    full = run(name="full", strategy=name, rank=4)
    head = 3 * 4 * (32 * 3 + 3)
    assert (mixed.metrics()[1]["bytes_up"] - head) * 12 == (
        full.metrics()[1]["bytes_up"] - head
    ) * 7


def test_other_methods_refuse_mixed_ranks(run):
    with pytest.raises(UserError, match="FedAvg needs one rank"):
        run(strategy="fedavg", client_ranks="1,2")


def test_subspace_reg_starts_at_the_base_model_with_an_orthonormal_basis():
    for b, a in dense.factors(SubspaceReg().initialize(START)):
        np.testing.assert_allclose(b.T @ b, np.eye(3), atol=1e-6)
        assert not a.any()


def test_svd_redistribute_keeps_dead_directions_trainable():
    zero = {name: 0 * tensor if "lora_B" in name else tensor for name, tensor in START.items()}
    strategy = SVDRedistribute()
    replies = [federation.reply(message, zero, 1) for message in federation.ask(strategy, zero, 2)]
    for b, a in dense.factors(federation.aggregate(strategy, replies).adapter):
        assert not b.any() and np.linalg.norm(a, axis=1).min() > 0.5


def test_neighbouring_seeds_do_not_share_their_draws():
    draws = {
        seed: [
            tuple(sample(range(100), Rules(fraction_train=0.1, sampling="random"), seed, r))
            for r in range(20)
        ]
        for seed in (42, 43)
    }
    assert len({*draws[42], *draws[43]}) == 40 and all(len(draw) == 10 for draw in draws[42])


@pytest.mark.parametrize(("clients", "fraction"), [(10, 0.3), (7, 0.5), (100, 0.01)])
def test_clients_take_turns(clients, fraction):
    rules, turns = Rules(fraction_train=fraction), np.zeros(clients)
    for server_round in range(1, 30):
        turns[sample(range(clients), rules, 42, server_round)] += 1
        assert np.ptp(turns) <= 1
    assert sample(range(clients), rules, 42, 1) != sample(range(clients), rules, 42, 1, attempt=1)
