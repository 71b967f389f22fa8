"""A class is its name: in the data, in a checkpoint's head and in an adapter's."""

import json

import pytest
import tiny
import torch
import transformers
from parts import prepare
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file

from subspace_fl.common.errors import UserError
from subspace_fl.experiment.summary import log_data

WEIGHT, BIAS = (f"base_model.model.classifier.{kind}" for kind in ("weight", "bias"))


@pytest.fixture
def labelled(settings, written):
    def config(labels, /, **keys):
        rows = [{"text": f"row {n}", "label": label} for n, label in enumerate(labels)]
        return settings(data=written(rows), eval_data="", **keys)

    return config


@pytest.mark.parametrize(
    ("labels", "classes", "numbers"),
    [
        (["1.0", "0", "1", "0.00"], ["0", "1"], [1, 0, 1, 0]),
        (["001", "1", "1.1", "1.10"], ["001", "1", "1.1", "1.10"], [0, 1, 2, 3]),
        (["cafe\u0301", "CAFÉ", "ｔｅａ", "tea\u200b"], ["CAFÉ", "ｔｅａ"], [0, 0, 1, 1]),
        (["Lyon, FR", "Nice, FR", "Bonn, DE"], ["Bonn, DE", "Lyon, FR", "Nice, FR"], [1, 2, 0]),
        (["[none]", "Science/Tech", "0.5"], ["0.5", "Science/Tech", "[none]"], [2, 1, 0]),
    ],
)
def test_spellings_of_a_class_are_one_and_other_names_are_not(labelled, labels, classes, numbers):
    data = prepare(labelled(labels * 5)).data
    assert data.labels == classes and data.rows.targets.tolist() == numbers * 5


@pytest.mark.parametrize(
    ("labels", "kind"),
    [
        (["['x', 'y']", "['y']"] * 9, "lists of tags"),
        (["[0, 3]", "[2]", "[]"] * 9, "lists of tags"),
        (["late|urgent", "billing"] * 9, "lists of tags"),
        (["late, urgent", "urgent", "billing"] * 9, "lists of tags"),
        (["late;urgent", "urgent;lost"] * 9, "lists of tags"),
        ([n / 5 for n in range(26)] * 9, "real-valued scores"),
        (["0,13", "0,57", "0,9"], "real-valued scores"),
        ([f"T-{n}" for n in range(40)], "ids or free text"),
    ],
    ids=range(8),
)
def test_other_things_are_refused_for_what_they_are_unless_listed(labelled, labels, kind):
    with pytest.raises(UserError, match=f"look like {kind}"):
        prepare(labelled(labels).replace(task="classification"))
    listed = list(dict.fromkeys(map(str, labels)))
    assert prepare(labelled(labels, labels=json.dumps(listed))).data.labels == listed


def test_the_classes_are_named_and_the_suspicious_ones_pointed_out(labelled, caplog):
    found = prepare(labelled([*["0", "1"] * 20, *["-1"] * 9, "49"]))
    log_data(found.recipe, found.data)
    assert "4: '-1' 9, '0' 20, '1' 20, '49' 1" in caplog.text
    unlabelled, total = (line for line in caplog.messages if "suspicious" in line)
    assert "'-1'" in unlabelled and "'49'" in total and "row 50" in total


def classifier(folder, names):
    model = transformers.AutoModelForSequenceClassification.from_pretrained(
        folder, id2label=dict(enumerate(names))
    )
    torch.nn.init.normal_(model.classifier.bias)
    return model


@pytest.mark.parametrize(
    ("names", "rows"),
    [
        (["FOOD", "animal", "Colour"], [1, 2, 0]),
        (["tool", "food", "colour", "animal"], [3, 2, 1]),
        (["food", "animal"], [1, None, 0]),
        (["LABEL_0", "LABEL_1", "LABEL_2"], None),
        (["good", "bad", "food"], None),
    ],
)
def test_a_checkpoints_head_is_kept_by_name(run, model_folder, tmp_path, caplog, names, rows):
    model = classifier(model_folder("bert"), names)
    model.save_pretrained(tmp_path / "tuned")
    tiny.tokenizer("bert").save_pretrained(tmp_path / "tuned")
    found = load_file(run(model=str(tmp_path / "tuned"), num_server_rounds=0).weights_path)
    assert ("kept from the model" in caplog.text) == bool(rows)
    if not rows:
        headless = run(name="plain", num_server_rounds=0, classifier="skew-aware")
        torch.testing.assert_close(found, load_file(headless.weights_path))
    for name, saved in ((WEIGHT, model.classifier.weight), (BIAS, model.classifier.bias)):
        for own, row in zip(found[name], rows or (), strict=bool(rows)):
            torch.testing.assert_close(own, saved.mean(0) if row is None else saved[row])


@pytest.mark.parametrize("family", ["roberta", "distilbert", "llama"])
def test_our_own_results_score_the_same_in_any_order_of_labels(run, command, tmp_path, family):
    first = run(name="first", family=family, learning_rate=1e-2)
    command("export", first.path, tmp_path / "model")
    keys = {"family": family, "labels": "Food,animal,colour", "num_server_rounds": 0}
    for start in ({"model": str(tmp_path / "model")}, {"init_adapter": str(first.path)}):
        (row,) = run(name=next(iter(start)) + "-run", **keys | start).metrics()
        assert row["loss"] == pytest.approx(first.metrics()[-1]["loss"], rel=1e-4)


def test_a_nameless_adapters_head_is_kept_only_if_labels_names_it(run, model_folder, tmp_path):
    base = classifier(model_folder("bert"), "xyz")
    get_peft_model(base, LoraConfig(task_type="SEQ_CLS", r=2)).save_pretrained(tmp_path / "stock")
    saved = load_file(tmp_path / "stock/adapter_model.safetensors")[WEIGHT]
    for labels in ("", "food,animal,colour"):
        keys = {"init_adapter": str(tmp_path / "stock"), "labels": labels, "num_server_rounds": 0}
        found = load_file(run(name=f"run{len(labels)}", **keys).weights_path)[WEIGHT]
        assert found.equal(saved) == bool(labels)


def test_an_adapter_takes_new_classes_and_keeps_what_it_knew(run, command, written):
    first = run(learning_rate=1e-2)
    names = [f"new {letter}" for letter in "abcde"]
    rows = [{"text": f"{n} {name}", "label": name} for name in names for n in range(12)]
    grown = run(name="grown", init_adapter=str(first.path), data=written(rows), num_server_rounds=0)
    assert list(grown.config().reading.labels) == [*first.config().reading.labels, *names]
    assert grown.metrics()[0]["by_class"] == first.metrics()[-1]["by_class"]

    def drift(name, rows, **keys):
        keys |= {"init_adapter": str(first.path), "data": written(rows), "num_server_rounds": 1}
        return run(name=name, **keys).metrics()[1]["client_drift"]

    assert drift("only new", rows) == 0 < drift("asked", rows, learning_rate=1e-3)
    assert drift("both", rows + tiny.rows("classification", 9, seed=5)) > 0
