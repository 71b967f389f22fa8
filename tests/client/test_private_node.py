"""A node in a private run, against a server that the test plays."""

import json
from dataclasses import replace

import numpy as np
import pytest
import tiny
import torch
from parts import prepare
from sites import Sites

from subspace_fl import experiment
from subspace_fl.client import work
from subspace_fl.client.home import Home
from subspace_fl.client.ledger import Ledger
from subspace_fl.client.node import Node
from subspace_fl.config.run_config import parse
from subspace_fl.privacy.accounting import Spent
from subspace_fl.runs.folder import RunFolder
from subspace_fl.runs.gain import read_gain
from subspace_fl.transport import wire
from subspace_fl.transport.masked_sum import MaskedSum


def private_sites(folder, settings, names="ab", **own):
    config = settings(epsilon=4, sample_rate=1.0, num_server_rounds=3)
    return Sites(folder, config, names, **own)


@pytest.fixture
def sites(tmp_path, settings):
    return private_sites(tmp_path, settings)


def briefed(sites, run=0, plan=None, **keys):
    config = sites.briefing.config | {key.replace("_", "-"): value for key, value in keys.items()}
    changed = sites.briefing.plan.model_copy(update=plan or {})
    return replace(sites.briefing, run_id=f"{run:032}", config=config, plan=changed)


def greet(sites, briefing):
    return sites.ask("a", "greet", briefing=briefing, starting=True)


def add_up(sites, briefing=None, fewest=0, **changes):
    """The total's values and tensors, or else the nodes' failures."""
    request = replace(sites.request, **changes)
    request = replace(request, summing=replace(request.summing, fewest=fewest))
    layout = request.layout(sites.tallies, sites.gradients)
    total = MaskedSum(sites.call, briefing or sites.briefing, request, layout.size)
    total = total.over(sites.names)
    return total.failures if total.vector is None else layout.decode(total.vector)


def spent(sites, name="a"):
    return [entry.spent for entry in Ledger(Home(sites.folder / name)).entries().values()]


def test_a_run_beyond_the_policy_is_refused_by_name_until_the_operator_allows_it(sites):
    louder = briefed(sites, plan={"noise": 1.5})  # its config still says 4
    plain = replace(briefed(sites, epsilon="none"), plan=None)
    for briefing, reason in (
        (plain, "does not allow a run without privacy"),
        (replace(briefed(sites, epsilon="auto"), plan=None), "does not allow a run without"),
        (louder, "does not allow epsilon above 4, and the run costs 5."),
        (briefed(sites, plan={"score_noise": 0.5}), "does not allow epsilon above 4"),
        (briefed(sites, plan={"delta": 0.01}), "does not allow delta above 1e-06"),
        (replace(sites.briefing, plan=None), "do not go together"),
        (replace(sites.briefing, format=2), "UserError"),  # its split would depend on all rows
        (briefed(sites, task="text", labels=""), "not for the task text"),
        (briefed(sites, max_train_rows=5), "max-train-rows cannot be set"),
        (briefed(sites, max_eval_rows=5), "max-eval-rows cannot be set"),
    ):
        assert reason in greet(sites, briefing).failure
    assert "without privacy" in add_up(sites, plain)["a"]  # a greeting can be left out
    assert not spent(sites)
    sites.edit("a", "epsilon = 4.0", "epsilon = 6")
    assert greet(sites, louder).about and greet(sites, plain).failure
    sites.edit("a", "epsilon = 6", 'epsilon = "none"')
    assert greet(sites, plain).about


def test_retries_restarts_and_other_runs_all_count(sites, command):
    for run in range(2):
        for _ in range(3):  # the same round each time
            sites.nodes["a"] = Node(sites.folder / "a")
            assert isinstance(add_up(sites, briefed(sites, run), evaluate=None), tuple)
        assert add_up(sites, briefed(sites, run))["a"] == "the run has used up its epsilon"
    assert spent(sites) == [Spent(trainings=3)] * 2
    refusal = greet(sites, briefed(sites, run=2)).failure
    assert "its privacy budget is 8, of which other runs have spent 7.9" in refusal
    assert "privacy budget" in add_up(sites, briefed(sites, run=2))["a"]
    audit = command("audit", sites.folder / "a")
    assert "spent ε = 3.99" in audit or "spent ε = 4.00" in audit
    assert "Of its privacy budget, ε = 8, it has spent 7.9" in audit


def test_a_run_cannot_change_its_terms(sites):
    add_up(sites)
    for changed in (briefed(sites, eval_fraction=0.5), briefed(sites, plan={"noise": 99.0})):
        assert "has changed since it began" in add_up(sites, changed)["a"]


def test_the_spending_is_on_disk_before_any_work(sites, monkeypatch):
    monkeypatch.setattr(work.Client, "answer", lambda *_: 1 / 0)
    assert "ZeroDivisionError" in add_up(sites)["a"] and spent(sites) == [Spent(1, 1)]


def test_a_damaged_ledger_stops_the_node(sites, caplog):
    add_up(sites)
    (sites.folder / "a/ledger.json").write_text("")
    assert add_up(sites).keys() == {"a"} and "ledger.json is damaged" in caplog.text


def noise_between(first, second):
    """Its deviation in one total, from two with the same signal."""
    gaps = torch.cat([(first[1][name] - second[1][name]).flatten() for name in first[1]])
    return gaps.std().item() * first[0]["weight"] / 2**0.5


@pytest.mark.parametrize(("fewest", "variances"), [(0, 4), (3, 2), (4, 4 / 3)])
def test_the_same_request_gets_fresh_noise_of_the_stated_size(
    tmp_path, settings, fewest, variances
):
    sites = private_sites(tmp_path, settings, "abcd", d={"rank": 1})
    totals = []
    for _ in range(2):
        sites.nodes = {name: Node(tmp_path / name) for name in sites.names}
        torch.manual_seed(0), np.random.seed(0)
        totals.append(add_up(sites, fewest=fewest))
    expected = sites.briefing.plan.noise * variances**0.5
    assert noise_between(*totals) == pytest.approx(expected, rel=0.08)  # five deviations
    assert all(totals[0][0][name] != totals[1][0][name] for name in ("rows", "correct", "loss-sum"))


def test_a_node_shares_its_noise_only_where_no_smaller_sum_can_be_opened(tmp_path, settings):
    sites = private_sites(tmp_path, settings, "abcde")
    for fewest in (3, 4):  # three of five is a majority, but not if one of them is disloyal
        sites.request = replace(
            sites.request, summing=replace(sites.request.summing, fewest=fewest)
        )
        answer, _ = sites.mask("a", sites.share(sites.advertise()))  # without asking for `least`
        assert "the sum may have fewer" in answer.failure
    sites.edit("a", "unmasked = false", "unmasked = true")
    assert "only under a mask" in sites.send("a", sites.request, "work")[0].failure
    assert not spent(sites)

    sites.edit("d", "budget = 8.0", "budget = 1")
    assert isinstance(add_up(sites, fewest=4), tuple)
    sites.edit("e", "budget = 8.0", "budget = 1")
    assert add_up(sites, fewest=4).keys() == {"d", "e"}


def test_an_unmasked_reply_has_noise_and_no_count(sites):
    sites.edit("a", "unmasked = false", "unmasked = true")
    request = replace(sites.request, summing=None)
    (first, arrays), (second, again) = (sites.send("a", request, "work") for _ in range(2))
    assert first.metrics == {"num-examples": 1, "server-round": 1}
    assert first.sums["rows"] % 1 and first.sums != second.sums and arrays != again


@pytest.mark.parametrize(
    ("extra", "keys"),
    [
        ({"text": "cat", "label": "secret"}, {}),
        ({"text": "", "label": "animal"}, {}),
        (None, {"eval_fraction": 0.9999}),
        (None, {"eval_fraction": 0.0001}),
        (None, {"labels": "x,y,z"}),
    ],
)
def test_no_row_decides_whether_a_node_answers(sites, extra, keys):
    rows = tiny.rows("classification", 20, seed=0)
    tiny.write_jsonl(sites.folder / "a.jsonl", [*rows, *filter(None, [extra])])
    briefing = briefed(sites, **keys)
    assert greet(sites, briefing).about
    assert add_up(sites, briefing)[0]["weight"] == 2
    assert isinstance(add_up(sites, briefing, train=None, last=True), tuple)


def test_a_node_never_numbers_the_classes_by_its_own_rows(sites, caplog):
    assert greet(sites, briefed(sites, labels="")).failure
    assert "needs two labels or more, not only []" in caplog.text


def test_the_operator_is_told_what_the_server_is_not(tmp_path, settings, caplog):
    sites = private_sites(tmp_path, settings)
    assert "too few rows for a useful private result" in caplog.text  # on joining
    caplog.clear()
    answer = greet(sites, briefed(sites, labels="animal,colour"))
    assert "rows" not in answer.model_dump_json() and not spent(sites)
    assert "6 rows are left out: the run lacks their labels" in caplog.text
    assert "too few rows" in caplog.text and "if all 2 sites are this size" in caplog.text


def test_a_node_keeps_its_exact_scores(sites):
    add_up(sites, train=None, last=True)
    (own,) = (sites.folder / "a/runs").iterdir()
    held_out = json.loads((own / "run.json").read_text())["evaluation-rows"]
    right = json.loads((own / "metrics.jsonl").read_text())["accuracy"] * held_out
    assert held_out and right == pytest.approx(round(right))


def test_a_nodes_report_shows_what_it_gained(sites, command):
    add_up(sites, train=None, last=True)
    assert not sites.ask("a", "close", scores={"accuracy": 0.625, "loss": 1.5}).failure
    (own,) = (sites.folder / "a/runs").iterdir()
    sent = (sites.folder / "a/record.jsonl").read_text()
    assert "0.625" in command("personalize", own)
    gain, exact = read_gain(own), json.loads((own / "metrics.jsonl").read_text())
    assert gain.own.keys() == {"alone", "federated", "personal"}
    assert gain.own["federated"]["loss"] == pytest.approx(exact["loss"], rel=1e-5)
    assert "own rows: alone" in (own / "report.html").read_text()
    assert (sites.folder / "a/record.jsonl").read_text() == sent


def test_every_count_by_class_has_the_stated_noise(sites):
    sites.edit("a", "unmasked = false", "unmasked = true")
    request = replace(sites.request, summing=None, train=None)
    replies = [sites.send("a", request, "work")[0].sums for _ in range(4)]
    counts = np.array([[sums[name] for name in sites.tallies] for sums in replies])
    assert counts.shape[1] == 1 + 3 * 3 + 6 and (counts % 1).all()
    expected = sites.briefing.plan.score_noise * 5**0.5  # a row, its loss, and three counts
    assert counts.var(0, ddof=1).mean() ** 0.5 == pytest.approx(expected, rel=0.5)


def test_an_adapter_that_overflows_on_its_rows_does_not_make_a_node_fail(sites):
    huge = {name: torch.full_like(tensor, 1e30) for name, tensor in sites.start.items()}
    values, gradient = add_up(sites, train=huge, evaluate=huge, last=True)
    assert values["weight"] == 2 and all(part.abs().max() < 20 for part in gradient.values())


def test_a_plan_that_would_keep_the_accountant_busy_is_malformed(sites):
    values = json.loads(wire.pack(wire.Ask(step="greet", briefing=sites.briefing)).values)
    for key, value in (("steps", 10**9), ("trainings", 10**9), ("noise", 1e-9), ("delta", 0)):
        plan = values["briefing"]["plan"] | {key: value}
        sent = json.dumps(values | {"briefing": values["briefing"] | {"plan": plan}})
        answer = wire.read_answer(sites.nodes["a"].answer(wire.Packet(sent.encode())))
        assert f"malformed at 'briefing.plan.{key}'" in answer.failure


@pytest.mark.parametrize("task", tiny.TASKS)
def test_a_node_does_every_task_and_keeps_a_result_that_evaluates(
    tmp_path, settings, command, task
):
    sites = Sites(tmp_path, settings(task, epsilon=4, sample_rate=1.0), "ab")
    assert all(sites.ask(name, "greet", starting=True).about for name in "ab")
    other = {name: tensor + 0.05 for name, tensor in sites.start.items()}
    values, gradient = add_up(sites, last=True, reference=other if task == "preference" else None)
    assert values["weight"] == 2 and gradient.keys() == set(sites.gradients)
    (own,) = (tmp_path / "a/runs").iterdir()
    held_out = prepare(RunFolder(own).config()).data.evaluation.indices
    rows = tiny.rows(task, 20, seed=0)
    data = tiny.write_jsonl(tmp_path / "held.jsonl", [rows[index] for index in held_out])
    found = json.loads(command("evaluate", own, "--data", data))
    assert found["loss"] == pytest.approx(RunFolder(own).metrics()[0]["loss"], rel=1e-4)


def test_no_row_decides_which_columns_are_labels(tmp_path, settings):
    sites = Sites(tmp_path, settings("multi-label", epsilon=4), "ab")
    rows = [{"text": f"row {n}", "animal": 1, "food": 0} for n in range(30)]
    counts = []
    for others in ([], [{"text": f"odd {n}", "animal": 7, "food": 0} for n in range(30)]):
        data = tiny.write_jsonl(tmp_path / "flags.jsonl", rows + others)
        config = parse(sites.briefing.config).replace(data=data)
        counts.append(experiment.prepare(config, on_a_node=True)[1].rows.class_counts(4).tolist())
    assert counts == [[0, 30, 0, 0]] * 2
