"""Methods and diagnostics from sums alone."""

import math

import dense
import numpy as np
import pytest
import tiny
import torch
from safetensors.torch import load_file

from subspace_fl.client.work import Client
from subspace_fl.common.errors import UserError
from subspace_fl.privacy import sums
from subspace_fl.server import from_sums
from subspace_fl.strategies import FedAvg, SubspaceReg, strategy_names
from subspace_fl.training import loop

START = dense.random_adapter(0)
LAYOUT = sums.Layout(sums.TRAINING_VALUES, {name: t.shape for name, t in START.items()})


def vector_of(adapter, rows, **values):
    movement = {name: adapter[name] - START[name] for name in START}
    found = sums.describe_update(START, movement, {"train_loss": 1 / rows, "examples": 3}, rows, 2)
    return LAYOUT.encode(found | {"bounded": 0} | values, movement)


@pytest.mark.parametrize("seed", range(4))
def test_a_round_from_sums_against_the_dense_formulas(seed):
    rows = np.random.default_rng(seed).integers(1, 10**5, 4)
    clients, p = [dense.nudged(START, 1e-3, 10 * seed + k) for k in range(1, 5)], rows / rows.sum()
    values, movement = LAYOUT.decode(sum(map(vector_of, clients, rows.tolist())))
    outcome = from_sums.combine(SubspaceReg(), START, {}, 1, values, movement, lora_alpha=6)
    for layer, (b, a) in enumerate(dense.factors(outcome.adapter)):
        pairs = [dense.factors(client)[layer] for client in clients]
        u, s, vt = dense.truncated_svd(
            sum(w * b @ a for w, (b, a) in zip(p, pairs, strict=True)), 3
        )
        np.testing.assert_allclose(b @ a, u * s @ vt, atol=2e-5)
    expected = dense.diagnostics(clients, p, START, START, scale=2)
    known = {key: value for key, value in outcome.metrics.items() if key in expected and value}
    assert len(known) == 6 and known == pytest.approx({k: expected[k] for k in known}, rel=2e-2)
    assert outcome.metrics["train_loss"] == pytest.approx(4 / rows.sum())


def test_the_largest_numbers_of_the_most_clients_do_not_wrap_around():
    layout, edge = sums.Layout(["weight", "x"], {"t": torch.Size([2])}), np.nextafter(sums.LIMIT, 0)
    largest = {"t": torch.tensor([edge * sums.STEP, -edge * sums.STEP], dtype=torch.float64)}
    one = layout.encode({"weight": 1, "x": -edge}, largest)
    values, movement = layout.decode(one * sums.MAX_CLIENTS)
    assert values["x"] == pytest.approx(-edge * sums.MAX_CLIENTS)
    torch.testing.assert_close(movement["t"], largest["t"].float())
    for bad in (1.01 * sums.LIMIT, math.nan, -math.inf):
        with pytest.raises(UserError, match="its loss or counts"):
            layout.encode({"weight": 1, "x": bad}, largest)
        with pytest.raises(UserError, match="its update"):
            layout.encode({"weight": 1, "x": 0}, {"t": torch.tensor([0, bad * sums.STEP])})


@pytest.mark.parametrize("name", strategy_names())
def test_every_method_works_from_sums_or_is_refused_by_name(run, tmp_path, name):
    keys = {"strategy": name, "fraction_train": 0.67, "learning_rate": 1e-3}
    if name == "fedrot-lora":
        with pytest.raises(UserError, match="FedRotLoRA needs each client's own update"):
            run(secure_sum=True, **keys)
        assert not (tmp_path / "run").exists()
        return
    clear, summed = (
        run(name=f"run{on}", secure_sum=on, **keys).metrics()[-1] for on in (False, True)
    )
    is_exact = name not in ("subspace-reg", "svd-redistribute", "flexlora")
    for key in ("loss", "train_loss", "client_drift", "examples"):
        assert summed[key] == pytest.approx(clear[key], rel=1e-4 if is_exact else 1e-2), key


def test_a_method_that_changes_the_rule_must_say_that_sums_will_do():
    class Median(FedAvg):
        def combine(self, clients, weights, previous, server_round): ...

    class Named(FedAvg): ...

    assert Named.from_sums and not Median.from_sums


@pytest.mark.parametrize("task", tiny.TASKS)
@pytest.mark.parametrize("share", [0.67, 1])
def test_evaluation_from_sums_equals_central_and_resumes_exactly(run, task, share):
    keys = {"secure_sum": True, "fraction_train": share, "num_server_rounds": 3}
    central, whole = (
        run(task, "central", **keys),
        run(task, "whole", evaluation="federated", **keys),
    )
    for ours, theirs in zip(whole.metrics(), central.metrics(), strict=True):
        assert "by_client" not in ours and ours["loss"] == pytest.approx(theirs["loss"], rel=1e-5)
    run(task, evaluation="federated", **keys | {"num_server_rounds": 1})
    assert run(task, evaluation="federated", resume=True, **keys).metrics() == whole.metrics()


@pytest.mark.parametrize("name", ["subspace-reg", "flexlora"])
def test_with_mixed_ranks_a_client_moves_its_directions_and_leaves_the_rest(run, monkeypatch, name):
    seen, train = [], loop.train

    def watched(model, *rest):
        before = model.read()
        seen.append((before, (found := train(model, *rest))[0]))
        return found

    def product(adapter, layer):
        return adapter[layer.replace("lora_A", "lora_B")] @ adapter[layer] / len(adapter[layer])

    monkeypatch.setattr(loop, "train", watched)
    keys = {
        "strategy": name,
        "rank": 4,
        "client_ranks": "1,2,4",
        "secure_sum": True,
        "averaging": 0,
    }
    keys |= {"server_momentum": 0, "weighting": "uniform", "learning_rate": 1e-4}
    first = load_file(run(num_server_rounds=1, **keys).weights_path)
    second = load_file(run(resume=True, **keys).weights_path)
    layer = next(name for name in first if "lora_A" in name)
    assert [len(before[layer]) for before, _ in seen[3:]] == [1, 2, 4]
    expected = sum(product(after, layer) - product(before, layer) for before, after in seen[3:]) / 3
    found = product(second, layer) - product(first, layer)
    assert (found - expected).norm() < 0.35 * expected.norm()


@pytest.mark.parametrize("classifier", ["skew-aware", "fitted"])
def test_a_client_that_diverges_holds_itself_back(run, monkeypatch, classifier):
    plainly = Client._train

    def diverging(self, request, start):
        trained, metrics = plainly(self, request, start)
        shift = 1000 * ((request.round, request.client) == (2, 1))
        return {name: tensor + shift for name, tensor in trained.items()}, metrics

    keys = {"secure_sum": True, "classifier": classifier, "head_learning_rate": 1e-2}
    usual = run(name="usual", **keys).metrics()
    monkeypatch.setattr(Client, "_train", diverging)
    metrics = run(**keys).metrics()
    assert [row["bounded"] for row in metrics[1:]] == [0, 1] and not usual[2]["bounded"]
    assert metrics[2]["client_drift"] < 1e3 * usual[2]["client_drift"]
