"""The head's fits, against scikit-learn on stock features, and on deployed nodes."""

import time
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import peft
import pytest
import tiny
import torch
import transformers
from parts import loaded_model, prepare
from safetensors.torch import load_file
from sites import Sites
from sklearn.linear_model import LogisticRegression

from subspace_fl.client import head_gradient
from subspace_fl.common import cache
from subspace_fl.common.errors import Refusal, UserError
from subspace_fl.config.keys import Rules
from subspace_fl.model.adapter import digest, role
from subspace_fl.runs.checkpoint import State, read_checkpoint
from subspace_fl.server import head_fit
from subspace_fl.server.head_fit import HeadFit, LostError
from subspace_fl.tasks.base import texts
from subspace_fl.tasks.base.features import Standardiser
from subspace_fl.tasks.classification import Classification
from subspace_fl.transport import wire
from subspace_fl.transport.clients import Clients, InProcess
from subspace_fl.transport.masked_sum import MaskedSum
from subspace_fl.transport.messages import Reply, Request, Summing

WEIGHT = "base_model.model.classifier.weight"
HEAD_TASKS = [
    "classification",
    "multi-label",
    "regression",
    "token-classification",
    "multiple-choice",
]


def head_of(adapter):
    return {name: tensor for name, tensor in adapter.items() if role(name) == "head"}


def gradient_at(head, parts, model, rows, by_rows=False):
    below = digest(head, without=model.output_names)
    request = Request(0, 0, summing=Summing(by_rows=by_rows), fit=head, fit_on=below)
    return head_gradient.at(request, parts.recipe, model, rows)


def test_the_fit_is_the_pooled_logistic_regression(run, model_folder, monkeypatch):
    monkeypatch.setattr(texts, "GENTLE_NAME_LOGIT", 0.0)
    monkeypatch.setattr(head_fit, "SUMS", 200)
    monkeypatch.setattr(head_fit, "LEAST_GAIN", 1e-9)
    folder = run(num_server_rounds=0, dirichlet_beta=0.05, eval_data="", pooling="model")
    config, tokenizer = folder.config(), transformers.AutoTokenizer
    rows = prepare(config).data.training
    made = [tiny.rows("classification", 60, seed=0)[index]["text"] for index in rows.indices]
    batch = tokenizer.from_pretrained(model_folder("bert"))(made, padding=True, return_tensors="pt")
    x = transformers.AutoModel.from_pretrained(model_folder("bert"))(**batch).pooler_output
    x = x.detach().double()
    mean, spread = x.mean(0), x.var(0, correction=0).sum().sqrt()
    along = torch.outer(mean, mean) / (mean @ mean)
    standard = x @ ((torch.eye(32) - along) / spread + along * 0.3 / mean.norm())
    stock = LogisticRegression(C=10, fit_intercept=False, tol=1e-9, max_iter=1000)
    expected = stock.fit(standard, [row.target for row in rows]).predict_proba(standard)
    found = (x @ load_file(folder.weights_path)[WEIGHT].double().T).softmax(1)
    np.testing.assert_allclose(found, expected, atol=5e-3)
    assert folder.metrics()[0]["examples"] == len(rows)


@pytest.mark.parametrize("task", HEAD_TASKS)
def test_no_split_changes_the_fit_and_it_lowers_the_loss(run, settings, task, monkeypatch):
    monkeypatch.setattr(head_fit, "SUMS", 6)  # rounding grows with each step
    keys = {"num_server_rounds": 0, "dirichlet_beta": 0.1, "classifier": "fitted"}
    split, pooled = run(task, "split", **keys), run(task, "pooled", pooled=True, **keys)
    ours, theirs = (head_of(load_file(folder.weights_path)) for folder in (split, pooled))
    torch.testing.assert_close(ours, theirs, rtol=1e-2, atol=1e-2)

    parts = prepare(settings(task, **keys))
    model, rows = loaded_model(parts.spec), parts.data.training

    def loss(folder):
        head = parts.task.as_trained(model, head_of(model.without_pooling(folder)))
        values, _ = gradient_at(head, parts, model, rows)
        return values["train_loss"]

    monkeypatch.setattr(HeadFit, "before_training", lambda _, state, *rest: state)
    unfitted = run(task, "unfitted", **keys)
    assert loss(load_file(split.weights_path)) < loss(load_file(unfitted.weights_path))


@pytest.mark.parametrize("task", HEAD_TASKS)
@pytest.mark.parametrize("family", ["bert", "llama"])
def test_a_clients_gradient_is_that_of_the_whole_model(settings, task, family):
    family = "roberta" if (task, family) == ("multiple-choice", "llama") else family
    parts = prepare(settings(task, family))
    model, rows = loaded_model(parts.spec), parts.data.training_rows(0)
    pieces = [piece for row in rows for piece in parts.task.pieces(row)]
    loss = parts.task.score(model.forward, pieces).loss / sum(map(parts.task.count, pieces))
    loss.backward()
    expected, head = model.head[model.output_name].grad.clone(), head_of(model.read())
    values, means = gradient_at(head, parts, model, rows)
    assert values["train_loss"] == pytest.approx(loss.item(), rel=1e-4)
    torch.testing.assert_close(means[model.output_name], expected, rtol=1e-3, atol=1e-5)


def test_millions_of_large_features_fit_into_a_sum(settings, monkeypatch):
    parts = prepare(settings())
    model, rows = loaded_model(parts.spec), parts.data.training
    seen = {"features": torch.full((4, 32), 300.0), "targets": torch.zeros(4, dtype=torch.long)}
    monkeypatch.setattr(head_gradient, "_features", lambda *_: seen | {"examples": 4})
    head, many = head_of(model.read()), rows[np.zeros(5 * 10**6, int)]
    values, means = gradient_at(head, parts, model, many, by_rows=True)
    layout = Request(0, 0, fit=head).fit_layout(WEIGHT)
    torch.testing.assert_close(layout.decode(layout.encode(values, means))[1], means)


def test_a_budget_of_examples_bounds_the_fits_too(run):
    first, _, last = run(max_local_examples=2).metrics()
    assert first["examples"] == 3 * 2
    assert (last["last_fit"]["examples"], last["examples"]) == (3 * 2 * 2, 3 * 2 * 3)


def test_the_last_fit_is_at_the_optimum_for_the_features_that_stock_peft_gives(
    run, model_folder, monkeypatch
):
    monkeypatch.setattr(head_fit, "SUMS", 200)
    monkeypatch.setattr(head_fit, "LEAST_GAIN", 1e-9)
    folder = run(dirichlet_beta=0.05, eval_data="", pooling="model", learning_rate=1e-2)
    rows, base = prepare(folder.config()).data.training, model_folder("bert")
    made = [tiny.rows("classification", 60, seed=0)[index]["text"] for index in rows.indices]
    batch = transformers.AutoTokenizer.from_pretrained(base)(
        made, padding=True, return_tensors="pt"
    )
    saved = load_file(folder.weights_path)
    stock = transformers.AutoModelForSequenceClassification.from_pretrained(
        base, num_labels=len(saved[WEIGHT])
    )
    stock = peft.PeftModel.from_pretrained(stock, folder.adapter_path)
    x = stock.bert(**batch).pooler_output.detach().double()
    errors = stock(**batch).logits.detach().softmax(1).double()
    errors[range(len(rows)), [row.target for row in rows]] -= 1
    standardise = Standardiser.of(x)
    change = saved[WEIGHT] - read_checkpoint(folder.checkpoint_path).carried["trained"][WEIGHT]
    assert change.norm() > 0.1
    expected = -standardise(standardise(errors.T @ x)) / Classification.head_decay
    assert change.dist(expected) < 0.02 * expected.norm()


@pytest.mark.parametrize("task", ["classification", "multiple-choice"])
@pytest.mark.parametrize("stop", [0, 1])
@pytest.mark.parametrize("keys", [{}, {"server_momentum": 0, "averaging": 0, "secure_sum": True}])
def test_a_finished_run_that_gets_more_rounds_equals_an_unbroken_one(run, task, stop, keys):
    whole = run(task, "whole", **keys)
    run(task, "parts", num_server_rounds=stop, **keys)
    parts = run(task, "parts", num_server_rounds=2, resume=True, **keys)
    assert parts.metrics() == whole.metrics()
    assert parts.weights_path.read_bytes() == whole.weights_path.read_bytes()


def test_a_last_fit_that_fails_loses_no_round(run, monkeypatch):
    def lost(*_):
        raise LostError({"1": "gone"})

    whole = run(name="whole")
    with monkeypatch.context() as patch:
        patch.setattr(HeadFit, "after_training", lost)
        with pytest.raises(UserError, match="goes on from round 2"):
            run(name="parts")
    assert run(name="parts", resume=True).metrics() == whole.metrics()


def test_a_classifier_trains_under_a_softened_head_that_stays_as_it_is(run):
    fitted = load_file(run(name="alone", num_server_rounds=0).weights_path)[WEIGHT]
    held = read_checkpoint(run().checkpoint_path).carried["trained"][WEIGHT]
    torch.testing.assert_close(held, 0.6 * fitted)
    moved = read_checkpoint(run(name="moved", head_learning_rate=1e-2).checkpoint_path)
    assert not moved.carried["trained"][WEIGHT].allclose(held, atol=1e-3)


def test_all_that_is_below_the_output_layer_travels_once_in_a_fit(run, monkeypatch):
    exchange, sent = InProcess.exchange, []

    def note(self, requests):
        sent.extend([len(requests[0].fit)] if requests[0].fit and requests[0].round else [])
        return exchange(self, requests)

    monkeypatch.setattr(InProcess, "exchange", note)
    run()
    assert sent[0] > 2 and set(sent[1:]) == {2}


def test_a_runs_features_leave_the_cache_long_before_its_rows(run, tmp_path, monkeypatch):
    monkeypatch.setenv("SUBSPACE_FL_CACHE", str(own_cache := tmp_path / "cache"))
    run(name="first", num_server_rounds=0)
    features, rows = (set(own_cache.glob(f"*/{name}.*")) for name in ("features", "tokens"))
    later = time.time() + 7 * 3600
    monkeypatch.setattr(cache, "time", SimpleNamespace(time=lambda: later))
    run(name="second", num_server_rounds=0, seed=1)
    assert features and not any(path.exists() for path in features)
    assert rows and all(path.exists() for path in rows)


def test_features_that_were_lost_from_the_cache_are_not_found_with_another_adapter(settings):
    parts = prepare(settings())
    model = loaded_model(parts.spec)
    request = Request(0, 1, summing=Summing(), fit=head_of(model.read()), fit_on="0" * 64)
    with pytest.raises(Refusal, match="no longer has the features"):
        head_gradient.at(request, parts.recipe, model, parts.data.training)


@pytest.mark.parametrize(
    ("task", "family", "keys"),
    [("classification", "bert", {"epsilon": 4}), ("multiple-choice", "llama", {})],
)
def test_where_no_head_can_be_fitted_that_is_said(settings, task, family, keys):
    config = settings(task, family, **keys)
    assert prepare(config).recipe.schedule.classifier == "skew-aware"
    with pytest.raises(UserError, match="A head is fitted only"):
        prepare(config.replace(classifier="fitted"))


def test_a_client_that_is_lost_on_the_way_starts_the_fit_again(run, monkeypatch):
    whole, exchange, calls = run(name="whole", num_server_rounds=0), InProcess.exchange, []

    def fail_once(self, requests):
        calls.append(requests)
        return exchange(self, requests) | ({1: Reply(failure="gone")} if len(calls) == 3 else {})

    monkeypatch.setattr(InProcess, "exchange", fail_once)
    broken = run(name="broken", num_server_rounds=0)
    assert broken.weights_path.read_bytes() == whole.weights_path.read_bytes()
    assert broken.metrics()[0]["dropped"] == {"1": "gone"}


class Nodes(Clients):
    def __init__(self, sites):
        super().__init__(dict(enumerate(sites.names)), {})
        self.sites = sites

    def exchange(self, requests):
        packer, replies = wire.Packer(self.sites.briefing), {}
        for k, request in requests.items():
            packet = self.sites.nodes[self.names[k]].answer(wire.pack(*packer.ask(request)))
            replies[k] = wire.read_reply(wire.read_answer(packet), packet.arrays, request)
        return replies

    def add_up(self, request, chosen, size):
        names = [self.names[k] for k in chosen]
        return MaskedSum(self.sites.call, self.sites.briefing, request, size).over(names)


def test_nodes_fit_under_masks_and_without_only_if_their_operators_allow(
    tmp_path, settings, monkeypatch
):
    monkeypatch.setattr(head_fit, "SUMS", 3)
    sites = Sites(tmp_path, settings(), "ab")

    task = prepare(settings()).task

    def fit(masked):
        outputs = [WEIGHT, WEIGHT.replace("weight", "bias")]
        fitting = HeadFit(outputs, task, Rules(), Nodes(sites), masked)
        state = fitting.before_training(State(0, sites.start, {}), [0, 1], 0)
        return fitting.after_training(replace(state, round=1), [0, 1], 0).adapter[WEIGHT]

    masked = fit(masked=True)
    with pytest.raises(LostError, match="does not allow an unmasked reply"):
        fit(masked=False)
    for name in "ab":
        sites.edit(name, "unmasked = false", "unmasked = true")
    assert fit(masked=False).equal(masked) and not masked.equal(sites.start[WEIGHT])


def test_a_private_node_gives_no_gradient_without_noise(tmp_path, settings):
    sites = Sites(tmp_path, settings(epsilon=4), "ab")
    request = Request(0, 0, summing=Summing(), fit=head_of(sites.start))
    size = request.fit_layout(WEIGHT).size
    for keys, reason in (({}, "fits no head"), ({"classifier": "fitted"}, "UserError")):
        briefing = replace(sites.briefing, config=sites.briefing.config | keys)
        total = MaskedSum(sites.call, briefing, request, size).over(["a", "b"])
        assert total.vector is None and reason in total.failures["a"]


def test_a_node_takes_only_a_head_of_the_runs_shape(tmp_path, settings):
    sites = Sites(tmp_path, settings(), "ab")
    head = head_of(sites.start)
    for wrong in (
        dict(list(sites.start.items())[1:]),
        head | {WEIGHT: head[WEIGHT][:1]},
        head | {WEIGHT: head[WEIGHT] / 0},
    ):
        request = Request(0, 0, summing=Summing(), fit=wrong)
        total = MaskedSum(sites.call, sites.briefing, request, 1).over(["a", "b"])
        assert "it was sent" in total.failures["a"]
