"""The penalty and the local loop, against dense formulas and a stock PEFT loop."""

import dataclasses

import numpy as np
import pytest
import tiny
import torch
from parts import loaded_model, on_machine, prepare
from peft import LoraConfig, get_peft_model

from subspace_fl.common.errors import UserError
from subspace_fl.config.keys import Schedule
from subspace_fl.experiment import settle
from subspace_fl.lowrank import Factors
from subspace_fl.model import fingerprint
from subspace_fl.model.lora import LoraModel
from subspace_fl.model.stacks import gradient_of
from subspace_fl.training import Objective, Penalty, loop, scoring
from subspace_fl.training.optimizer import AdapterOptimizer
from subspace_fl.training.penalty import penalty_gradient

OBJECTIVES = [Objective(mu=0.7), Objective(mu=0.7, a_pull=0.2, b_pull=0.3, decay=1e-3)]


def toy_model():
    torch.manual_seed(0)
    layers = torch.nn.Sequential(
        *(torch.nn.Linear(*shape) for shape in ((9, 12), (12, 9), (9, 12)))
    )
    lora = LoraConfig(r=3, lora_alpha=6, target_modules=["0", "1", "2"], init_lora_weights=False)
    model = get_peft_model(layers, lora)
    return model, [Factors(m.lora_B["default"].weight, m.lora_A["default"].weight) for m in layers]


def dense_penalty(objective, pairs, references, scale):
    total = 0
    for pair, reference in zip(pairs, references, strict=True):
        b, a, b_g, a_g = (tensor.double() for tensor in (*pair, *reference))
        total += objective.mu * (scale * b @ a - scale * b_g @ a_g).square().sum()
        total += (
            objective.a_pull * (a - a_g).square().sum()
            + objective.b_pull * (b - b_g).square().sum()
        )
        total += objective.decay * (a.square().sum() + b.square().sum())
    return total / 2 / len(pairs)


def copies(pairs):
    return [Factors(b.detach().clone(), a.detach().clone()) for b, a in pairs]


@pytest.mark.parametrize("objective", OBJECTIVES)
@pytest.mark.parametrize("distance", [1, 1e-4, 0])
def test_penalty_and_its_gradient_equal_the_dense_formula(objective, distance):
    model, pairs = toy_model()
    penalty, references = Penalty(model, objective), copies(pairs)
    tensors = [tensor for pair in pairs for tensor in pair]
    for tensor in tensors:
        tensor.data += distance * torch.randn_like(tensor)
    expected = dense_penalty(objective, pairs, references, scale=2)
    assert penalty().item() == pytest.approx(expected.item(), rel=1e-5, abs=0)
    analytic = []
    for pair, reference in zip(pairs, references, strict=True):
        stacks = (Factors(b[None], a[None]) for b, a in (pair, reference))
        analytic += [part[0] / len(pairs) for part in penalty_gradient(objective, *stacks, 2)]
    slopes = torch.autograd.grad(expected, tensors)
    for gradients in (torch.autograd.grad(penalty(), tensors), analytic):
        for found, slope in zip(gradients, slopes, strict=True):
            assert (found - slope).norm() <= 1e-5 * slope.norm()


def test_drift_falls_as_one_over_mu_squared():
    drifts = []
    for mu in (300, 3000, 30_000):
        model, pairs = toy_model()
        x, y = torch.randn(32, 9), torch.randn(32, 12)
        penalty, references = Penalty(model, Objective(mu=mu)), copies(pairs)
        optimizer = torch.optim.SGD([t for pair in pairs for t in pair], lr=0.2 / mu, momentum=0.8)
        for _ in range(200):
            optimizer.zero_grad()
            ((model(x) - y).square().mean() + penalty()).backward()
            optimizer.step()
        drifts.append(dense_penalty(Objective(mu=1), pairs, references, 2).item())
    assert np.diff(np.log10(drifts)) == pytest.approx([-2, -2], abs=0.05)


@pytest.mark.parametrize("pull", [{"mu": 3}, {"mu_share": 0.4}])
def test_local_training_equals_a_stock_loop_with_the_dense_penalty(settings, pull):
    experiment = prepare(settings("multiple-choice", "llama"))
    task, rows = experiment.task, experiment.data.evaluation
    schedule = Schedule(2, batch_size=6, learning_rate=1e-2, adam_beta1=0.5, max_grad_norm=0.5)
    objective = Objective(**pull, b_pull=0.5, decay=1e-2)
    model = LoraModel(experiment.spec)
    start = model.new_adapter(2, seed=0)
    model.load(start, 4)
    trained, metrics = loop.train(model, task, rows, objective, schedule, seed=5)

    plain = LoraModel(on_machine(model.spec, fast_path=False))
    plain.load(start, 4)
    tensors = list(plain.parameters.values())
    pairs = [
        Factors(m.lora_B["default"].weight, m.lora_A["default"].weight) for m in plain.lora_layers
    ]
    references, optimizer = (
        copies(pairs),
        torch.optim.AdamW(tensors, 1e-2, (0.5, 0.999), weight_decay=0),
    )
    norm = torch.nn.utils.get_total_norm
    for batch in loop.batches(len(rows), schedule, 5):
        (task.score(plain.forward, list(rows[batch])).loss / len(batch)).backward()
        of_mu = torch.autograd.grad(dense_penalty(Objective(mu=1), pairs, references, 2), tensors)
        unit_share = (norm(of_mu) / norm([tensor.grad for tensor in tensors])).item()
        mu = objective.mu or (unit_share and objective.mu_share / unit_share)
        dense_penalty(dataclasses.replace(objective, mu=mu), pairs, references, 2).backward()
        torch.nn.utils.clip_grad_norm_(tensors, 0.5)
        optimizer.step()
        optimizer.zero_grad()
    for name, tensor in plain.parameters.items():
        torch.testing.assert_close(trained[name], tensor.detach().cpu(), atol=1e-4, rtol=0)
    assert (metrics["steps"], metrics["examples"]) == (6, 32)
    assert metrics["penalty_gradient_share"] == pytest.approx(mu * unit_share, rel=1e-3)


@pytest.mark.parametrize("task", ["instruction", "multiple-choice"])
def test_tokens_per_pass_do_not_change_the_result(run, task):
    small, large = (
        run(task, f"run{n}", family="llama", max_tokens_per_pass=n) for n in (1, 10_000)
    )
    for key in ("loss", "train_loss", "client_drift"):
        assert small.metrics()[-1][key] == pytest.approx(large.metrics()[-1][key], rel=1e-4)


@pytest.mark.parametrize(
    ("task", "family"), [("instruction", "llama"), ("classification", "roberta")]
)
def test_a_four_bit_base_trains_with_checkpointing(run, task, family):
    folder = run(
        task,
        family=family,
        quantize=True,
        gradient_checkpointing=True,
        learning_rate=5e-3,
        partitioner="iid",
        num_server_rounds=6,
    )
    assert folder.metrics()[-1]["loss"] < folder.metrics()[0]["loss"]
    assert "Linear4bit" in str(LoraModel(settle(folder.config()).model).module)


def test_out_of_memory_ends_with_advice(run, monkeypatch):
    monkeypatch.setattr(loop, "batches", lambda *_: torch.empty(2**60, dtype=torch.uint8))
    with pytest.raises(UserError, match=r"Out of memory\. Lower max-tokens-per-pass"):
        run()


def test_a_base_model_is_recognised_in_any_number_format(settings, tmp_path):
    spec = prepare(settings(family="roberta")).spec
    original = LoraModel(spec).fingerprint
    for change in ({"precision": "bfloat16"}, {"quantize": True}):
        assert fingerprint.match(original, LoraModel(on_machine(spec, **change)).fingerprint)
    other = dataclasses.replace(spec, model=tiny.save_model("roberta", tmp_path, seed=1))
    assert not fingerprint.match(original, LoraModel(other).fingerprint)


@pytest.mark.parametrize(("batch_size", "epochs", "steps"), [(16, 1, 4), (2, 1, 8), (1, 7, 100)])
def test_the_automatic_rate_follows_the_width_and_the_steps(settings, batch_size, epochs, steps):
    experiment = prepare(settings("instruction"))
    model, found = LoraModel(experiment.spec), []
    for rate in ("auto", 0.04 / (32 * steps) ** 0.5):
        model.load(model.new_adapter(2, seed=0), 4)
        schedule = Schedule(epochs, batch_size=batch_size, learning_rate=rate)
        rows = experiment.data.evaluation
        found.append(loop.train(model, experiment.task, rows, Objective(), schedule, seed=0)[0])
    torch.testing.assert_close(*found)


def test_each_epoch_covers_the_rounds_rows_once():
    schedule = Schedule(local_epochs=2, max_local_examples=30, batch_size=8)
    steps = list(loop.batches(100, schedule, seed=0))
    assert [len(step) for step in steps] == [8, 8, 8, 6] * 2
    first, second = np.concatenate(steps[:4]), np.concatenate(steps[4:])
    assert len(set(first)) == 30 and set(first) == set(second) and list(first) != list(second)


@pytest.mark.parametrize("family", [*tiny.ENCODERS, *tiny.CAUSAL])
def test_without_model_dropout_training_sees_the_model_that_is_evaluated(settings, family):
    experiment = prepare(settings("multiple-choice", family))
    model, task, rows = LoraModel(experiment.spec), experiment.task, experiment.data.evaluation
    model.load(model.new_adapter(2, seed=0), 4)
    expected = task.metrics(scoring.evaluate(model, task, rows))["loss"]
    _, metrics = loop.train(model, task, rows, Objective(), Schedule(batch_size=16), seed=0)
    assert metrics["train_loss"] == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize(("length", "share"), [(1.0, 1 / 1.2), (0.002, 1 / 101)])
def test_a_faint_gradient_gives_a_short_step(settings, length, share):
    model = loaded_model(prepare(settings()).spec)
    optimizer = AdapterOptimizer(model, Objective(), 0.1, 0, 0.9, None, faint_gradient=0.2)
    factors = optimizer.penalty.factors
    before = factors[0].clone()
    for factor in factors:
        gradient_of(factor).fill_(length / sum(map(torch.numel, factors)) ** 0.5)
    optimizer.step(max_grad_norm=0)
    torch.testing.assert_close(before - factors[0], torch.full_like(before, 0.1 * share))
