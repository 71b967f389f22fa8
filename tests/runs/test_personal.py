"""What a site gains: its personal model, and both views of it."""

import csv
import json

import numpy as np
import pytest
import tiny
import torch
from scipy.stats import binomtest

from subspace_fl.common.errors import UserError
from subspace_fl.report import sites
from subspace_fl.runs.folder import RunFolder
from subspace_fl.runs.gain import Gain, read_gain
from subspace_fl.tasks.classification import shares


def accuracy(command, folder, data):
    return json.loads(command("evaluate", folder, "--data", data))["accuracy"]


def test_a_site_learns_its_own_classes_and_sees_both_views(run, command, written):
    shared = run()
    before = shared.weights_path.read_bytes()
    rows = [row for row in tiny.rows("classification", 450, seed=5) if row["label"] == "food"]
    rows += [{"text": f"{row['text']} loud", "label": "noise"} for row in rows[:12]]
    own = written([{"note": row["text"], "kind": row["label"]} for row in rows])
    everyone = shared.config().datasets.eval_data
    flags = "--data", own, "-stext-column=note", "-slabel-column=kind", "--everyone", everyone
    shown = command("personalize", shared.path, *flags)

    personal = RunFolder(shared.path / "personal")
    gain = read_gain(personal.path)
    assert list(personal.config().reading.labels) == ["animal", "colour", "food", "noise"]
    assert gain.own["personal"]["accuracy"] == personal.metrics()[-1]["accuracy"] > 0.8
    assert gain.own["personal"]["loss"] < gain.own["federated"]["loss"]
    assert gain.everyone["personal"]["loss"] > gain.everyone["federated"]["loss"]
    assert gain.everyone["federated"]["accuracy"] == accuracy(command, shared.path, everyone)
    assert gain.own.keys() == gain.everyone.keys() == {"alone", "federated", "personal"}
    assert "own rows" in shown and "everyone's" in shown
    assert "This site" in (personal.path / "report.html").read_text()
    assert shared.weights_path.read_bytes() == before
    assert command("personalize", shared.path, *flags) == shown
    assert json.loads(command("predict", personal.path, "old rice"))["label"] == "food"


@pytest.mark.parametrize("task", tiny.TASKS)
def test_any_task_is_personalised_also_after_a_private_run(run, command, written, task):
    shared = run(task, epsilon=8)
    own = written(tiny.rows(task, 80, seed=3))
    command("personalize", shared.path, "--data", own, "--no-alone")
    gain = read_gain(shared.path / "personal")
    assert gain.own.keys() == {"federated", "personal"}
    assert gain.own["personal"]["loss"] != gain.own["federated"]["loss"]
    assert not RunFolder(shared.path / "personal").config().privacy.is_on


def test_personalize_names_what_it_lacks(run, command):
    shared = run()
    for flags, reason in (
        ((), "name the site's rows with --data"),
        (("--data=no.csv",), "no.csv"),
        (("--data=no.csv", "-snum-clients=3"), "sets num-clients itself"),
    ):
        with pytest.raises(UserError, match=reason):
            command("personalize", shared.path, *flags)
    assert not (shared.path / "personal").exists()


def test_compare_scores_each_site_on_its_own_files_rows(settings, command, written, tmp_path):
    columns = {"north": "body", "south": "text"}
    for part, seed in (("train", 0), ("test", 1)):
        for number, (site, column) in enumerate(columns.items()):
            rows = tiny.rows("classification", 45, seed + 2 * number)
            own = [row for row in rows if row["label"] != list(tiny.WORDS)[number]]
            written([{column: r["text"], "label": r["label"]} for r in own], f"{part}/{site}.jsonl")
    keys = {"data": tmp_path / "train", "eval-data": tmp_path / "test", "partitioner": "files"}
    keys |= {"text-column": "north=body", "model": settings().basics.model, "num-server-rounds": 2}
    shown = command(
        *("compare", "--strategies=fedavg,local-only,personal", "--seeds=1,2"),
        *("--columns=own_accuracy,loss", f"--output-dir={tmp_path / 'out'}"),
        *(f"--set={key}={value}" for key, value in keys.items()),
    )
    assert all(shown.count(f"[{number}/6]") == 1 for number in range(1, 7))
    assert "north, seed 2" in shown and "of 4 sites" in shown and "overlap" not in shown

    with (tmp_path / "out/sites.csv").open() as file:
        lines = [line for line in csv.DictReader(file) if line["seed"] == "1"]
    assert len(lines) == 6
    for line in lines:
        folder = tmp_path / "out" / line["method"] / "seed-1"
        if line["method"] != "fedavg":
            folder /= f"client-{list(columns).index(line['site'])}"
        own = accuracy(command, folder, tmp_path / f"test/{line['site']}.jsonl")
        assert float(line["own_accuracy"]) == pytest.approx(own)
        assert float(line["accuracy"]) == pytest.approx(
            accuracy(command, folder, keys["eval-data"])
        )


def test_the_verdict_counts_only_what_lies_outside_wilsons_interval():
    for right, rows in ((0, 7), (14, 30), (299, 300), (12, 12)):
        expected = binomtest(right, rows).proportion_ci(method="wilson")
        assert sites.interval(right / rows, rows) == pytest.approx(expected, abs=1e-4)
    gains = {
        str(ours): Gain(100, {"alone": {"accuracy": 0.8}, "federated": {"accuracy": ours}})
        for ours in (0.6, 0.75, 0.85, 0.9, 1.0)
    }
    assert "better than training alone at 2 of 5 sites and worse at 1" in sites.verdict(gains)[0]


@pytest.mark.parametrize("seed", range(3))
def test_offsets_make_a_head_expect_each_class_as_often_as_it_occurs(seed):
    logits = torch.from_numpy(np.random.default_rng(seed).normal(0, 1, (200, 5)))
    counts = torch.tensor([120.0, 50, 25, 5, 0])
    expected = (logits + shares.offsets(logits, counts)).softmax(1).sum(0)
    assert expected.tolist() == pytest.approx(counts.tolist(), abs=0.05)
