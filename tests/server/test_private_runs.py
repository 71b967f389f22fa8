"""Whole private runs: simulated, and with real nodes in this process."""

import json
import re
import subprocess
import sys

import federation
import pytest
import stock_scores
import tiny
import torch
import transformers
from flwr.app import Message
from parts import prepare
from safetensors.torch import load_file
from sites import Sites

from subspace_fl import experiment, server_app
from subspace_fl.client import work
from subspace_fl.client.home import Home
from subspace_fl.client.ledger import Ledger
from subspace_fl.common.errors import UserError
from subspace_fl.config.formats import History
from subspace_fl.report import write_report
from subspace_fl.runs.folder import RunFolder
from subspace_fl.server.recorder import Recorder
from subspace_fl.strategies import strategy_names
from subspace_fl.training import private
from subspace_fl.transport import envelope
from subspace_fl.transport.deployment import Deployment

PRIVATE = {"epsilon": 4, "sample_rate": 1.0}  # without sampling, the accountant is quickest


@pytest.mark.parametrize("steps", [1, 2])
@pytest.mark.parametrize("task", tiny.TASKS)
def test_every_task_learns_under_noise(run, written, task, steps):
    data = written(tiny.rows(task, 600, seed=2))
    keys = {"data": data, "epsilon": 8, "num_server_rounds": 6 // steps, "eval_every": 0}
    keys |= {"private_steps": steps, "averaging": 0}
    keys |= {"learning_rate": 0.02} | ({"head_learning_rate": 0.02} if task == "regression" else {})
    start = run(task, "start", **PRIVATE | keys | {"num_server_rounds": 0}).metrics()[0]
    *earlier, last = run(task, **PRIVATE | keys).metrics()
    assert last["loss"] < 0.95 * start["loss"]
    spent = [row["epsilon"] for row in (*earlier, last)]
    assert spent == sorted(set(spent)) and spent[0] == 0 and 7.98 < spent[-1] <= 8
    assert last["train_loss"] is last["examples"] is None


@pytest.mark.parametrize("name", strategy_names())
def test_every_method_runs_or_is_refused_by_name(run, name):
    keys = PRIVATE | {"strategy": name}
    if name == "fedrot-lora":
        with pytest.raises(UserError, match="FedRotLoRA needs each client's own update"):
            run(**keys)
        keys["secure_sum"] = False
    for steps in (1, 2):
        weights = load_file(run(name=str(steps), private_steps=steps, **keys).weights_path)
        products = [weights[n.replace("_A", "_B")] @ a for n, a in weights.items() if "_A" in n]
        assert all(0 < product.norm() < 10 for product in products)


@pytest.mark.parametrize("signal", [0, 0.01, 1, 1e4])
def test_a_step_is_bounded_with_few_rows_and_with_very_many(settings, signal):
    case = prepare(settings("instruction", epsilon=4, learning_rate=0.01))
    direction, noise = torch.randn(2, 500, 500, generator=torch.Generator().manual_seed(0))
    gradient = {"x.lora_A.weight": signal * direction + noise}
    (moved,) = private.step(None, case.task, gradient, 1.0, case.recipe.schedule).values()
    along = -(moved * direction).mean()
    assert moved.std() < 0.0101 and along < 0.01 / 11
    assert along == pytest.approx(min(0.01 * signal, 0.01 / 12), rel=0.1, abs=6e-5)


def test_the_penalty_acts_in_local_steps(run):
    keys = PRIVATE | {"private_steps": 8, "num_server_rounds": 1, "learning_rate": 0.01}
    loose, held = (run(name=str(mu), mu=mu, **keys).metrics()[1] for mu in (0, 10))
    assert held["client_drift"] < 0.7 * loose["client_drift"]


@pytest.mark.parametrize("keys", [{}, {"private_steps": 2, "secure_sum": False}])
def test_a_stopped_simulation_resumes_exactly_but_gets_no_more_rounds(run, monkeypatch, keys):
    keys = keys | PRIVATE | {"num_server_rounds": 3, "evaluation": "federated", "eval_every": 1}
    whole, record = run(name="whole", **keys), Recorder.record

    def stopping(self, state, scores):
        if state.round == 1:
            raise KeyboardInterrupt
        record(self, state, scores)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Recorder, "record", stopping)
        run(**keys)
    resumed = run(resume=True, **keys)
    assert resumed.metrics() == whole.metrics()
    assert resumed.weights_path.read_bytes() == whole.weights_path.read_bytes()
    for key, value in (("num_server_rounds", 4), ("eval_every", 2), ("epsilon", 8)):
        with pytest.raises(UserError, match=f"{key.replace('_', '-')} was"):
            run(resume=True, **keys | {key: value})


def test_noisy_scores_are_near_the_exact_ones_or_absent(run, written, caplog):
    keys = PRIVATE | {"eval_data": written(tiny.rows("classification", 900, seed=5))}
    keys |= {"classifier": "plain", "head_learning_rate": 1e-3}  # no row's loss is cut at 8
    exact = run(name="exact", **keys).metrics()[-1]
    noisy = run(name="noisy", evaluation="federated", **keys).metrics()[-1]
    for key, most in (("accuracy", 0.05), ("loss", 0.4)):
        assert 0 < abs(noisy[key] - exact[key]) < 4 * noisy[f"{key}_noise"] < most
    few = run(name="few", evaluation="federated", max_eval_rows=2, **keys)
    assert "loss" not in few.metrics()[-1] and "Too few rows are held out" in caplog.text
    assert "differentially private" in (few.adapter_path / "README.md").read_text()


def test_mean_pooling_loads_with_stock_libraries_and_starts_another_run(run, command, tmp_path):
    folder = run(**PRIVATE)
    loss = folder.metrics()[-1]["loss"]
    assert folder.config().lora.pooling == "mean"
    stock = subprocess.check_output([sys.executable, stock_scores.__file__, folder.path])
    assert json.loads(stock) == [pytest.approx(loss, rel=1e-4)]
    data = f"--data={folder.config().datasets.eval_data}"
    assert json.loads(command("evaluate", folder.path, data))["loss"] == pytest.approx(loss)
    going_on = run(name="more", init_adapter=str(folder.path), num_server_rounds=0)
    assert going_on.metrics()[0]["loss"] == pytest.approx(loss)

    command("export", folder.path, tmp_path / "model")
    served = transformers.pipeline("text-classification", tmp_path / "model", device="cpu")
    (theirs,), ours = (
        served("the old cat"),
        json.loads(command("predict", folder.path, "the old cat")),
    )
    assert (theirs["label"], theirs["score"]) == (ours["label"], pytest.approx(ours["probability"]))
    inputs = served.tokenizer(["the old cat"], return_tensors="pt")
    output = served.model.bert(**inputs, output_hidden_states=True)
    mean = output.hidden_states[-2].mean(1)
    assert torch.cosine_similarity(output.pooler_output, mean - mean.mean()) > 0.9999


def test_a_saved_classifier_and_other_families_keep_their_own_pooling(settings, run, command):
    exported = (first := run(name="first")).path / "model"
    command("export", first.path, exported)
    for config in (settings(model=str(exported)), settings(family="roberta")):
        assert not prepare(config.replace(epsilon=4)).spec.mean_pooling
    with pytest.raises(UserError, match="pooling='mean' is for a head on a whole text"):
        prepare(settings(family="roberta", pooling="mean"))


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"lora_dropout": 0.1}, "lora-dropout cannot be set in a private run"),
        ({"model_dropout": True}, "model-dropout cannot be set in a private run"),
        ({"epsilon": 0}, "epsilon cannot be 0"),
        ({"num_server_rounds": 5000}, "at most 1,000 rounds"),
        ({"task": "instruction", "learning_rate": 0}, "would spend ε on nothing"),
        ({"privacy_unit_column": "who"}, "privacy-unit-column: there is no column 'who'"),
    ],
)
def test_what_cannot_be_private_is_refused(run, keys, message):
    with pytest.raises(UserError, match=message):
        run(**PRIVATE | keys)


def test_check_shows_the_defaults_and_their_cost(settings, command):
    config = settings()
    keys = f"-smodel={config.basics.model}", f"-sdata={config.datasets.data}", "-srank=2"
    shown = command("check", *keys, "-sepsilon=4", "-sbatch-size=3")
    for said in ("at δ = 1e-06, for each row", "rounds of one step", "shared between the nodes"):
        assert said in shown
    assert "too few rows" in shown and "does not use 'batch-size'" in shown
    assert "privacy" not in command("check", *keys)
    deployed = command("check", "--deployment", keys[0], "-slabels=yes,no", "-ssample-rate=1")
    assert re.search(r"ε = (3.99|4.00) at", deployed) and "about 1,000 rows" in deployed


def people_rows(count, seed):
    spellings = ("P{}", " p{} ")
    rows = tiny.rows("classification", count, seed)
    return [row | {"who": spellings[i // 40 % 2].format(i % 40)} for i, row in enumerate(rows)]


def test_a_persons_rows_are_one_unit_on_one_side_at_one_client(settings, written):
    keys = {"data": written(people_rows(200, 0)), "eval_data": "", "validation_fraction": 0.2}
    config = settings(privacy_unit_column="who", evaluation="federated", **keys)
    data = prepare(config).data
    parts = [data.training_rows(k) for k in range(3)] + [data.evaluation_rows(k) for k in range(3)]
    people = [set(part.people) for part in (*parts, data.validation)]
    assert sum(map(len, people)) == len(set.union(*people)) == 40
    assert {len(unit) for unit in data.training.units()} == {5}

    other = written(people_rows(3, 1), "eval.jsonl")
    data = prepare(config.replace(eval_data=other, validation_fraction=0)).data
    assert len(data.training.units()) == 37

    seen = History(trained_rows=data.rows.hashes[:20])  # by an adapter to start from
    data = experiment.prepare(config, seen)[1]
    assert not set(data.training.people) & set(data.evaluation.people)


@pytest.fixture
def deployed(tmp_path, settings, monkeypatch):
    """Three real nodes, whose training fails at the counts in `faults`."""
    sites, answer, trainings = Sites(tmp_path, settings(epsilon=4), "abc"), work.Client.answer, []

    def carry_out(faults=(), **keys):
        def failing(client, request):
            if request.train and client.data.store is sites.nodes["a"]._host._last[1].data.store:
                trainings.append(request.round)
                assert len(trainings) not in faults
            return answer(client, request)

        def as_function(node):
            return lambda m: Message(
                envelope.wrap(node.answer(envelope.unwrap(m.content))), reply_to=m
            )

        def connect(run):
            grid = federation.Grid(dict(enumerate(map(as_function, sites.nodes.values()), 5)))
            nodes = Deployment(grid, run.briefing, 9, lambda rank: None)
            nodes.assemble(3, resuming=run.folder.started)
            return nodes

        monkeypatch.setattr(work.Client, "answer", failing)
        config = settings(data="demo", eval_data="", labels=list(tiny.WORDS), sample_rate=1.0)
        config = config.replace(output_dir=str(tmp_path / "run"), num_server_rounds=4, **keys)
        return RunFolder(server_app._serve(config, connect, simulated=False, report=False))

    return carry_out


def test_a_deployment_is_private_by_default_and_says_so(deployed, tmp_path):
    folder = deployed()
    (entry,) = Ledger(Home(tmp_path / "a")).entries().values()
    assert 3.98 < folder.metrics()[-1]["epsilon"] == entry.epsilon <= 4
    card, report = folder.adapter_path / "README.md", write_report(folder.path)
    for file in (card, report):
        assert "is (ε = 4, δ = 1e-06)-differentially private for each of its" in file.read_text()


def test_a_failed_try_costs_a_round_and_the_run_ends_within_its_epsilon(deployed, tmp_path):
    with pytest.raises(UserError, match="Too few clients"):
        deployed(faults=[2], max_failed_rounds=1, eval_every=1)
    rows = deployed(resume=True, eval_every=1).metrics()
    assert [len(row["clients"]) for row in rows] == [0, 3, 3, 3, 0]
    (entry,) = Ledger(Home(tmp_path / "a")).entries().values()
    assert entry.spent.trainings == 4 and rows[-1]["epsilon"] == entry.epsilon <= 4
    assert "not_evaluated" in rows[-1] and list((tmp_path / "a/runs").iterdir())


def test_a_node_that_keeps_failing_costs_only_one_try(deployed):
    rows = deployed(faults=range(1, 9), eval_every=0).metrics()
    assert [row["clients"] for row in rows] == [[], *[["b", "c"]] * 3, []]
