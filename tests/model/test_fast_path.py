"""Every fast path against stock Transformers and PEFT: scores and gradients, dropout off."""

import pytest
import tiny
import torch
from parts import on_machine, prepare

from subspace_fl.experiment import settle
from subspace_fl.model.fast import dropout, graphs
from subspace_fl.model.lora import LoraModel
from subspace_fl.tasks.base.texts import LabelledText
from subspace_fl.tasks.instruction.messages import Conversation

DEVICES = ["cpu", *["cuda"] * torch.cuda.is_available()]


def loss_and_gradients(spec, task, examples, max_tokens=0):
    model = LoraModel(on_machine(spec, max_tokens_per_pass=max_tokens))
    generator = torch.Generator().manual_seed(0)
    shapes = model.new_adapter(rank=3, seed=0)
    model.load({n: 0.2 * torch.randn(t.shape, generator=generator) for n, t in shapes.items()}, 4)
    model.module.train(spec.machine.gradient_checkpointing)  # checkpointing acts only in training
    total = 0.0
    for group in model.forward.passes(examples):
        loss = task.score(model.forward, [examples[index] for index in group]).loss
        loss.backward()
        total += loss.item()
        del loss
    return total, torch.cat([p.grad.flatten() for p in model.parameters.values()]), model.path


def assert_same(found, expected, tolerance=1e-4):
    assert found[0] == pytest.approx(expected[0], rel=tolerance)
    assert (found[1] - expected[1]).norm() < tolerance * expected[1].norm()


def small_case(settings, family, task, **changes):
    experiment = prepare(settings(task, family, **changes))
    return experiment.spec, experiment.task, list(experiment.data.evaluation)


@pytest.mark.parametrize("path", ["cpu", *["cuda", "cuda graphs"] * torch.cuda.is_available()])
@pytest.mark.parametrize(("family", "task"), tiny.CASES)
def test_fast_path_equals_plain_path(settings, monkeypatch, family, task, path):
    if path == "cuda":
        monkeypatch.setattr(graphs, "MOST_TOKENS", 0)
    spec, task, examples = small_case(settings, family, task, device=path.split()[0])
    fast = loss_and_gradients(spec, task, examples)
    # One row a pass: the reference has no padding between rows to get wrong.
    plain = loss_and_gradients(on_machine(spec, fast_path=False), task, examples, 1)
    assert_same(fast, plain)
    assert ("no packed path" in fast[2]) == (family in tiny.UNPACKED)


@pytest.mark.parametrize("family", ["roberta", "modernbert", "llama", "gemma3_text"])
def test_rows_longer_than_an_attention_chunk(settings, family):
    texts = [" ".join(tiny.FILLER * repeats) for repeats in (60, 37, 1, 2)]
    if family in tiny.ENCODERS:
        config = settings(family=family, task="classification", labels="a,b").replace(
            task="classification"
        )
        rows = [LabelledText(text) for text in texts]
    else:
        config = settings("instruction", family).replace(task="instruction")
        turns = [
            [{"role": r, "content": t[: len(t) // 2]} for r in ("user", "assistant")] for t in texts
        ]
        rows = list(map(Conversation, turns))
    recipe = settle(config)
    task, spec, examples = recipe.task, recipe.model, recipe.task.encode(rows)
    assert len(examples[0].ids[0]) > 400
    plain = on_machine(spec, fast_path=False)
    assert_same(
        loss_and_gradients(spec, task, examples, 4096), loss_and_gradients(plain, task, examples)
    )


@pytest.mark.parametrize("fast_path", [True, False])
def test_gradient_checkpointing_changes_nothing(settings, fast_path):
    spec, task, examples = small_case(settings, "llama", "multiple-choice", fast_path=fast_path)
    saving = on_machine(spec, gradient_checkpointing=True)
    assert_same(
        loss_and_gradients(saving, task, examples), loss_and_gradients(spec, task, examples)
    )


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("family", "task"), [("roberta", "multiple-choice"), ("llama", "instruction")]
)
def test_bfloat16_stays_near_float32(settings, family, task, device):
    spec, task, examples = small_case(settings, family, task, device=device)
    reduced = on_machine(spec, precision="bfloat16")
    assert_same(
        loss_and_gradients(reduced, task, examples), loss_and_gradients(spec, task, examples), 0.15
    )


def test_graph_shapes_are_few_and_waste_under_a_half():
    sizes = range(8, 1025)
    assert all(size <= graphs.bucket(size) < 1.5 * size for size in sizes)
    assert sorted(set(map(graphs.bucket, sizes)))[:6] == [8, 12, 16, 24, 32, 48]


def test_dropout_masks_have_the_rate_are_uncorrelated_and_follow_the_seed():
    x = torch.ones(400, 500)
    torch.manual_seed(0)
    first, second = dropout.mask_like(x, 0.1), dropout.mask_like(x, 0.1)
    assert (first == 0).float().mean() == pytest.approx(0.1, abs=0.003)
    assert first.mean() == pytest.approx(1, abs=0.004)
    assert ((first == 0) & (second == 0)).float().mean() == pytest.approx(0.01, abs=0.001)
    torch.manual_seed(0)
    assert dropout.mask_like(x, 0.1).equal(first)


def test_gradient_with_dropout_is_the_slope_of_the_loss(settings):
    spec, task, examples = small_case(settings, "roberta", "multiple-choice", lora_dropout=0.3)
    model = LoraModel(spec)
    start = {n: 0.1 * torch.randn_like(t) for n, t in model.new_adapter(3, 0).items()}

    def loss(adapter):
        model.load(adapter, 4)
        torch.manual_seed(1)
        return task.score(model.forward, examples).loss

    model.module.train()
    loss(start).backward()
    slope = {name: parameter.grad.cpu().clone() for name, parameter in model.parameters.items()}
    norm = torch.nn.utils.get_total_norm(slope.values())
    up, down = (loss({n: start[n] + h * slope[n] / norm for n in start}) for h in (1e-3, -1e-3))
    assert ((up - down) / 2e-3).item() == pytest.approx(norm.item(), rel=0.01)


@pytest.mark.parametrize("keys", [{"client_ranks": "1,2"}, {"strategy": "rolora"}])
@pytest.mark.parametrize("task", tiny.TASKS)
def test_a_whole_run_equals_the_plain_paths(run, task, keys):
    fast, plain = (
        run(task, f"run{on}", fast_path=on, num_server_rounds=3, **keys) for on in (True, False)
    )
    for key in ("loss", "train_loss", "client_drift"):
        assert fast.metrics()[-1][key] == pytest.approx(plain.metrics()[-1][key], rel=2e-3)
