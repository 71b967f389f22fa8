"""Each row's gradient against plain autograd's, and the bound on what a row or a person adds."""

import math
from dataclasses import replace

import numpy as np
import pytest
import tiny
import torch
from parts import on_machine, prepare

from subspace_fl.model.adapter import role
from subspace_fl.model.lora import LoraModel
from subspace_fl.model.unit_gradients import unit_gradients, unit_passes
from subspace_fl.training import private, scoring

DEVICES = ["cpu", *["cuda"] * torch.cuda.is_available()]


def trained_model(spec, size=0.2, **machine):
    model, generator = LoraModel(on_machine(spec, **machine)), torch.Generator().manual_seed(0)
    shapes = model.new_adapter(rank=3, seed=0)
    model.load({n: size * torch.randn(t.shape, generator=generator) for n, t in shapes.items()}, 4)
    model.train_only([n for n in shapes if role(n) != "head" or n == model.output_name])
    return model


def assert_as_autograd(case, **machine):
    """Single rows, of which some have one length, and people with two and three rows."""
    task, rows = case.task, list(case.data.evaluation)
    model, plain = trained_model(case.spec, **machine), trained_model(case.spec, fast_path=False)
    model.module.train(case.spec.machine.gradient_checkpointing)
    plain.module.eval()
    units = [[row] for row in rows[:5]] + [[rows[0]], rows[5:7], rows[7:10]]
    trained = {name: p for name, p in plain.parameters.items() if p.requires_grad}
    groups = list(unit_passes(model, units))
    assert sum(map(len, groups)) == len(units)
    for group in groups:
        found, losses = unit_gradients(model, group, lambda *of: task.score(*of).losses)
        for place, unit in enumerate(group):
            loss = sum(task.score(plain.forward, [row]).loss for row in unit)
            expected = torch.autograd.grad(loss, list(trained.values()))
            ours = torch.cat([found[name][place].flatten() for name in trained])
            expected = torch.cat([part.flatten() for part in expected])
            assert (ours - expected).norm() < 2e-4 * expected.norm() + 1e-6
            assert losses[place].item() == pytest.approx(loss.item(), rel=1e-4, abs=1e-6)
    return groups


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("family", "task"), tiny.CASES)
def test_each_units_gradient_is_plain_autograds(settings, family, task, device):
    groups = assert_as_autograd(prepare(settings(task, family, device=device)))
    assert (len(groups) == 8) == (family in tiny.UNPACKED)  # these are not packed


@pytest.mark.parametrize(
    ("task", "keys"),
    [
        ("classification", {"pooling": "mean"}),
        ("classification", {"gradient_checkpointing": True}),
        ("instruction", {"gradient_checkpointing": True}),
        ("instruction", {"max_tokens_per_pass": 40}),  # a person takes several passes
    ],
)
def test_so_it_is_with_other_settings(settings, task, keys):
    assert_as_autograd(prepare(settings(task, **keys)))


def flat(tensors):
    return torch.cat([tensor.flatten() for tensor in tensors.values()])


@pytest.mark.parametrize("size", [1e-3, 0.2, 30])
@pytest.mark.parametrize("task", tiny.TASKS)
def test_no_row_or_person_moves_a_sum_by_more_than_the_bound(settings, task, size):
    case = prepare(settings(task, epsilon=4))
    model, rows = trained_model(case.spec, size, max_tokens_per_pass=128), case.data.training
    units = np.split(np.random.default_rng(0).permutation(len(rows))[:18], [1, 2, 3, 4, 5, 7, 10])

    def sums(some):
        gradient = flat(private.bounded_gradient(model, case.task, rows, some))
        return gradient, private.bounded_scores(model, case.task, rows, some)

    (whole, scores), moved = sums(units), []
    for left_out in range(len(units)):
        gradient, fewer = sums(units[:left_out] + units[left_out + 1 :])
        moved.append((whole - gradient).norm().item())
        gaps = {name: sum - fewer.get(name, 0) for name, sum in scores.items() if name != "count"}
        gaps["loss-sum"] /= private.MOST_LOSS
        assert 1 <= math.hypot(*gaps.values()) < private.score_length(case.task) + 1e-4
    assert 0.3 < max(moved) <= 1
    assert not sums([])[0].any()


def test_a_row_that_gives_nan_adds_nothing_and_spoils_no_other(settings):
    case = prepare(settings(epsilon=4))
    model, rows = trained_model(case.spec), list(case.data.training)[:8]
    rare = case.task.tokenizer.convert_tokens_to_ids("<|end|>")
    model.module.get_input_embeddings().weight.data[rare] = math.nan
    longest = np.full(40, rare)  # it stands first in its pass, where padding reads from
    rows.append(rows[0]._replace(ids=[longest], marks=[0 * longest]))
    for bounded in (private.bounded_gradient, private.bounded_scores):
        found = [bounded(model, case.task, rows, np.arange(count)[:, None]) for count in (9, 8)]
        torch.testing.assert_close(*found, atol=1e-5, rtol=1e-5)


def test_a_models_own_dropout_is_off(settings):
    case = prepare(settings())
    model = trained_model(replace(case.spec, model_dropout=True, lora_dropout=0.5))
    rows = case.data.training[:4]
    twice = [private.bounded_gradient(model, case.task, rows, rows.units()) for _ in range(2)]
    assert flat(twice[0]).equal(flat(twice[1]))


def test_bounded_scores_are_the_plain_ones_where_no_bound_acts(settings):
    case = prepare(settings())
    model, rows = trained_model(case.spec, 0.05), case.data.evaluation
    expected = scoring.evaluate(model, case.task, rows)
    assert private.bounded_scores(model, case.task, rows, rows.units()) == pytest.approx(expected)
