"""Scores by class against scikit-learn, and those of answers against rouge-score."""

import json
import random
from collections import Counter

import numpy as np
import pytest
import tiny
from parts import loaded_model, prepare
from rouge_score.rouge_scorer import RougeScorer
from sklearn import metrics

from subspace_fl.common.errors import UserError
from subspace_fl.tasks.base import tallies
from subspace_fl.tasks.instruction import answers
from subspace_fl.training import private, scoring


def added(right, picked):
    return scoring.total(map(tallies.of_pick, right, picked))


@pytest.mark.parametrize("seed", range(20))
def test_scores_by_class_are_scikit_learns(seed):
    """Some classes have no row, some are never picked, and some are neither."""
    draw, labels = np.random.default_rng(seed), list("abcdefg")
    right, picked = (draw.choice(7, 40, p=draw.dirichlet([0.4] * 7)).tolist() for _ in range(2))
    found = tallies.by_class(added(right, picked), labels, noise=0)
    assert found["macro_f1"] == pytest.approx(metrics.f1_score(right, picked, average="macro"))
    columns = metrics.precision_recall_fscore_support(right, picked, zero_division=np.nan)
    assert list(found["by_class"]) == [labels[place] for place in sorted({*right, *picked})]
    for place, key in enumerate(("precision", "recall", "f1", "rows")):
        ours = np.array([own[key] for own in found["by_class"].values()], float)
        np.testing.assert_allclose(ours, columns[place])

    matrix = metrics.confusion_matrix(right, picked, labels=range(7)) * (1 - np.eye(7))
    listed = tallies.confusions(added(right, picked), labels, noise=0)
    assert [pair["rows"] for pair in listed] == sorted(matrix[matrix > 0], reverse=True)[:10]
    for pair in listed:
        assert matrix[labels.index(pair["label"]), labels.index(pair["predicted"])] == pair["rows"]


def test_a_runs_classes_are_scored_alike_wherever_the_rows_are(run, command):
    central = run(learning_rate=1e-2)
    data, final = central.config().datasets.eval_data, central.metrics()[-1]
    lines = command("predict", central.path, "--data", data).splitlines()
    right = [row["label"] for row in tiny.rows("classification", 16, seed=1)]
    picked = [json.loads(line)["label"] for line in lines]
    assert final["macro_f1"] == pytest.approx(metrics.f1_score(right, picked, average="macro"))
    others = [json.loads(command("evaluate", central.path, "--data", data))]
    for summed in (False, True):
        keys = {"evaluation": "federated", "secure_sum": summed, "num_server_rounds": 0}
        others.append(run(name=str(summed), init_adapter=str(central.path), **keys).metrics()[-1])
    for other in others:
        assert all(other[key] == final[key] for key in ("macro_f1", "by_class", "confusions"))
    assert final["confusions"]


def test_noise_is_stated_truly_and_invents_no_class_or_confusion():
    draw, labels, noise = np.random.default_rng(0), list("abcd"), 4.0
    right = draw.choice(3, 900).tolist()
    picked = [1 if true == 0 and draw.random() < 0.3 else true for true in right]
    exact = added(right, picked)

    def noisy():
        return {name: exact.get(name, 0) + draw.normal(0, noise) for name in tallies.names(4)}

    found = [tallies.by_class(noisy(), labels[:3], noise) for _ in range(400)]
    spread = np.std([scores["macro_f1"] for scores in found])
    assert spread == pytest.approx(found[0]["macro_f1_noise"], rel=0.15)
    spread = np.std([scores["by_class"]["a"]["recall"] for scores in found])
    assert spread == pytest.approx(found[0]["by_class"]["a"]["recall_noise"], rel=0.15)
    shown = Counter(n for _ in range(400) for n in tallies.by_class(noisy(), labels, noise))
    assert shown["macro_f1"] < 20  # no row has d, so a mean over all classes is not known
    pairs = (tallies.confusions(noisy(), labels, noise) for _ in range(400))
    pairs = Counter((pair["label"], pair["predicted"]) for listed in pairs for pair in listed)
    assert pairs.pop(("a", "b")) == 400 and pairs.total() < 10


@pytest.mark.parametrize("name", tiny.TASKS)
def test_no_person_moves_an_evaluation_by_more_than_its_noise_allows_for(settings, name):
    found = prepare(settings(name, max_new_tokens=4 * (name in ("instruction", "preference"))))
    task, rows, model = found.task, found.data.evaluation, loaded_model(found.spec)
    units = np.split(np.arange(len(rows)), [1, 2, 3, 6])

    def vector(units):
        sums = private.bounded_scores(model, task, rows, units, last=True)
        sums["loss-sum"] /= private.MOST_LOSS
        return np.array([sums.get(key, 0) for key in ("rows", "loss-sum", *task.tally_names)])

    whole = vector(units)
    for left_out in range(len(units)):
        moved = np.linalg.norm(whole - vector(units[:left_out] + units[left_out + 1 :]))
        assert 1 <= moved <= private.score_length(task) + 1e-6


def test_rouge_l_is_rouge_scores():
    draw, words = random.Random(0), [*tiny.FILLER, "Cat,", "7.5", "it's", "(dog)", "-"]
    for _ in range(200):
        ours, theirs = (" ".join(draw.choices(words, k=draw.randrange(30))) for _ in range(2))
        expected = RougeScorer(["rougeL"]).score(theirs, ours)["rougeL"].fmeasure
        assert answers.rouge_l(ours, theirs) == pytest.approx(expected)


def test_rouge_l_reads_other_scripts():
    assert answers.rouge_l("Привет, мир", "привет всем") == 0.5
    assert answers.rouge_l("今天下雨", "今天不下雨") == pytest.approx(8 / 9)


@pytest.mark.parametrize(
    ("answer", "reference", "pattern", "cut_off", "matches"),
    [
        (" Paris\n", "paris", "", False, 1),
        ("Paris", "Paris", "", True, 0),
        ("-4", "4", "", False, 0),
        ("<think>Rome?</think>Paris", "Paris", "", False, 1),
        ("#### 3, no: #### 72", "48 + 24\n#### 72", r"#### (\d+)", False, 1),
        ("#### 72, no: #### 3", "#### 72", r"#### (\d+)", False, 0),
        ("so it is 72", "72", r"\d+", False, 1),
        ("no idea", "none", r"\d+", False, 0),
    ],
)
def test_exact_match(answer, reference, pattern, cut_off, matches):
    assert answers.judge(answer, reference, pattern, cut_off=cut_off)["exact_match"] == matches


def test_answers_are_scored_as_they_are_predicted_one_by_one(run, command, written):
    texts = [row["instruction"] for row in tiny.rows("instruction", 60, seed=0)]
    rows = [{"instruction": text, "response": "one red"} for text in texts[:48]]
    asked = [
        {"instruction": f"{text} soup", "response": ("one red", "one blue")[number % 3 == 0]}
        for number, text in enumerate(texts[48:])
    ]
    keys = {"data": written(rows), "eval_data": written(asked, "asked.jsonl"), "rank": 8}
    folder = run("instruction", learning_rate=2e-2, local_epochs=12, max_new_tokens=8, **keys)
    said = [
        json.loads(command("predict", folder.path, row["instruction"], "--max-new-tokens=8"))
        for row in asked
    ]
    pairs = [(ours["response"], row["response"]) for ours, row in zip(said, asked, strict=True)]
    rouge = [RougeScorer(["rougeL"]).score(*pair)["rougeL"].fmeasure for pair in pairs]
    expected = {"exact_match": np.mean([a == b for a, b in pairs]), "rouge_l": np.mean(rouge)}
    assert 0 < expected["exact_match"] < expected["rouge_l"] < 1

    def evaluate(*flags):
        return json.loads(command("evaluate", folder.path, "--data", keys["eval_data"], *flags))

    summed = {"evaluation": "federated", "secure_sum": True, "num_server_rounds": 0}
    summed |= keys | {"init_adapter": str(folder.path), "max_new_tokens": 8}
    for found in (folder.metrics()[-1], evaluate(), run("instruction", "b", **summed).metrics()[0]):
        assert {key: found[key] for key in expected} == pytest.approx(expected)
    assert "exact_match" not in folder.metrics()[-2] | evaluate("--max-new-tokens=0")
    assert evaluate("--answer-pattern=^one")["exact_match"] > expected["exact_match"]
    short = evaluate("--max-new-tokens=1")
    assert (short["cut_off"], short["exact_match"], short["generated"]) == (1, 0, 12)
    assert json.loads(command("predict", folder.path, "cat", "--max-new-tokens=1"))["cut_off"]
    with pytest.raises(UserError, match="answer-pattern"):
        evaluate("--answer-pattern=(")
