"""A score comes from rows that the model never trained on."""

import json
import random
import shutil

import datasets
import numpy as np
import pytest
import tiny
from parts import prepare

from subspace_fl.cli import app
from subspace_fl.common.errors import UserError
from subspace_fl.data import split
from subspace_fl.tasks.base.rows import input_hash
from subspace_fl.tasks.base.texts import LabelledText


def numbered(start, stop):
    return [{"text": f"row {n}", "label": "ab"[n % 2]} for n in range(start, stop)]


def sides(config, rows):
    """The texts that are trained on, validated on and scored."""
    data = prepare(config).data
    parts = data.training, data.validation, data.evaluation
    return [{rows[index]["text"] for index in part.indices} for part in parts]


def test_a_rows_hash_never_changes():
    # printf '\ncafé time' | sha256sum
    assert input_hash(LabelledText(" Cafe\u0301\u00a0 TIME", "", "x")) == 0xFF4BCC47294B81E6


@pytest.mark.parametrize("seed", range(3))
def test_a_row_keeps_its_side_across_seeds_orders_and_files(settings, written, seed):
    def config(rows, **keys):
        return settings(data=written(rows), eval_data="", validation_fraction=0.1, **keys)

    rows = numbered(0, 600)
    whole = sides(config(rows), rows)
    assert [len(side) / 600 for side in whole] == pytest.approx([0.72, 0.08, 0.2], abs=0.04)
    some = random.Random(seed).sample(rows, 200)
    texts = {row["text"] for row in some}
    assert sides(config(some, seed=seed), some) == [side & texts for side in whole]


def test_beyond_the_scored_rows_held_out_ones_still_do_not_train(settings, written, monkeypatch):
    rows = numbered(0, 200)
    config = settings(data=written(rows), eval_data="")
    trained, _, scored = sides(config, rows)
    monkeypatch.setattr(split, "MAX_SCORED_ROWS", 5)
    still_trained, _, few = sides(config, rows)
    assert still_trained == trained and len(few) == 5 and few < scored


COPIES = {
    "classification": lambda n, text: {"text": text, "label": "ab"[n % 2]},
    "multiple-choice": lambda n, text: {
        "ctx": text,
        "endings": ["x", "y"][:: n % 2 * 2 - 1],
        "label": 0,
    },
    "instruction": lambda n, text: {"instruction": text, "response": f"answer {n}"},
    "multi-label": lambda n, text: {"text": text, "labels": ["a", "b"][n:]},
    "regression": lambda n, text: {"text": text, "label": n / 3},
    "token-classification": lambda n, text: {"tokens": text.split(), "tags": ["OBI"[n]] * 3},
    "preference": lambda n, text: {"prompt": text, "chosen": f"answer {n}", "rejected": "no"},
    "text": lambda n, text: {"text": text},
}


@pytest.mark.parametrize("task", tiny.TASKS)
def test_copies_of_an_input_stay_together_whatever_their_answers(settings, written, task):
    forms = ("café no {}", "CAFÉ  no {} ", "cafe\u0301\tno {}")
    rows = [COPIES[task](n, form.format(i)) for i in range(50) for n, form in enumerate(forms)]
    data = prepare(settings(task, data=written(rows), eval_data="")).data
    scored, trained = set(data.evaluation.indices // 3), set(data.training.indices // 3)
    assert scored and not scored & trained


def test_rows_of_eval_data_are_left_out_of_training_aloud(run, written, caplog):
    files = {"data": written(numbered(0, 40)), "eval_data": written(numbered(33, 50), "e.jsonl")}
    folder = run(**files, num_server_rounds=1, max_eval_rows=3)
    assert folder.metrics()[1]["examples"] == 2 * 33  # in the round, and in the head's last fit
    assert "7 rows also stand in eval-data" in caplog.text


def test_a_copy_of_the_training_file_is_refused(settings, written):
    copy = "text,label\n" + "".join(f"ROW {n},a\n" for n in reversed(range(40)))
    with pytest.raises(UserError, match="Every row of data also stands in eval-data"):
        prepare(settings(data=written(numbered(0, 40)), eval_data=written(copy)))


def test_a_split_that_the_data_does_not_have_is_refused(settings, tmp_path):
    datasets.Dataset.from_list(numbered(0, 40)).save_to_disk(tmp_path / "saved")
    for data in ("demo", str(tmp_path / "saved"), settings().datasets.data):
        with pytest.raises(UserError, match=r"eval-split is 'test', but .* has no splits"):
            prepare(settings(data=data, eval_data="", eval_split="test"))


def test_what_the_starting_adapter_trained_on_is_never_scored(run, written, settings, caplog):
    first = run(
        name="first", data=written(numbered(0, 60), "a.jsonl"), eval_data="", eval_fraction=0.05
    )
    rows = numbered(0, 160)
    keys = {"data": written(rows), "eval_data": "", "eval_fraction": 0.4, "evaluation": "federated"}
    trained = sides(first.config(), rows)[0]
    held = sides(settings(**keys), rows)[2]
    second = run(init_adapter=str(first.path), **keys)
    assert f"{len(held & trained)} rows are not scored" in caplog.text and held & trained
    shutil.rmtree(first.path)
    run(init_adapter=str(first.path), resume=True, num_server_rounds=3, **keys)
    for row in second.metrics():
        assert sum(own["rows"] for own in row["by_client"].values()) == len(held - trained)


def test_evaluate_says_when_rows_were_trained_on(run, capsys, written):
    folder = run(data=written(numbered(0, 30)), eval_data=written(numbered(30, 40), "e.jsonl"))
    app(["evaluate", str(folder.path), "--data", written(numbered(25, 40))], standalone_mode=False)
    printed = capsys.readouterr()
    assert json.loads(printed.out)["rows"] == 15 and "5 of them were trained on" in printed.err


def test_with_files_each_client_is_scored_on_its_own(settings, written, tmp_path):
    for number, name in enumerate(("east", "north", "west")):
        written(numbered(100 * number, 100 * number + 10), f"train/{name}.jsonl")
    written(numbered(500, 503), "test/West.jsonl")
    written("text,label\n" + "".join(f"new {n},a\n" for n in range(5)), "test/east.csv")
    folders = {"data": str(tmp_path / "train"), "eval_data": str(tmp_path / "test")}
    config = settings(**folders, partitioner="files", evaluation="federated")
    data = prepare(config).data
    found = {
        name: data.evaluation_rows(k).indices.tolist() for k, name in data.client_names.items()
    }
    assert found == {"east": [3, 4, 5, 6, 7], "north": [], "west": [0, 1, 2]}
    written(numbered(600, 603), "test/south.jsonl")
    with pytest.raises(UserError, match="eval-data has files for 'south'"):
        prepare(config).data.evaluation_rows(0)


def test_a_client_or_class_without_a_training_row_is_named(run, written, tmp_path, caplog):
    written(numbered(0, 20), "sites/big.jsonl")
    rare = written([{"text": "only here", "label": "rare"}], "sites/small.jsonl")
    folder = run(data=str(tmp_path / "sites"), eval_data=rare, partitioner="files")
    assert "no row trains 'rare'" in caplog.text and "small.jsonl' is left" in caplog.text
    assert len(np.load(folder.trained_rows_path)) == 20
