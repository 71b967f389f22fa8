"""Files as people save them give the clean file's rows, or a message that names the cause."""

import json
import sys
from types import ModuleType

import datasets
import numpy as np
import pandas as pd
import pytest
import tiny
from parts import prepare, read

from subspace_fl.common.errors import DataError, UserError
from subspace_fl.data import split
from subspace_fl.tasks.base.texts import LabelledText
from subspace_fl.tasks.instruction.messages import Conversation
from subspace_fl.tasks.multiple_choice import Question

TEXTS = ["NA", "null", "007", "2020-01-01", 'a, "b"; c\nd', "é"]
LABELS = ["01", "NA", "1", "None", "true", "1.0"]
CLEAN = [LabelledText(text, "", label) for text, label in zip(TEXTS, LABELS, strict=True)]
FRAME = pd.DataFrame({"text": TEXTS, "label": LABELS})
CSV = FRAME.to_csv(index=False)


SPREADSHEETS = {
    "clean": CSV,
    "byte-order mark": "\ufeff" + CSV,
    "semicolons": FRAME.to_csv(index=False, sep=";"),
    "tabs": FRAME.to_csv(index=False, sep="\t"),
    "CRLF": FRAME.to_csv(index=False, lineterminator="\r\n"),
    "empty rows": "\n,\n" + CSV.replace("007", "\n,\n007") + ",\n\n",
    "letter case": CSV.replace("text,label", " Text ,LABEL"),
    "title": "Tickets, with a label; March\n\n" + CSV,
    "separator line": "sep=;\n" + FRAME.to_csv(index=False, sep=";"),
    "index column": FRAME.to_csv(),
    "joined files": CSV.replace("007", "\ufeffText,Label\n007"),
    "spaces after separators": "text, label\n"
    + "".join(f'"{t.replace(chr(34), 2 * chr(34))}", "{c}"\n' for t, c in FRAME.values),
    "trailing separators": FRAME.assign(**{"": ""}).to_csv(index=False),
    "header twice": CSV.replace("007", "text,label\n007"),
}


@pytest.mark.parametrize("form", SPREADSHEETS)
def test_a_spreadsheets_csv_gives_the_clean_rows(written, form):
    assert read(written(SPREADSHEETS[form])) == CLEAN


@pytest.mark.parametrize(
    "form", ["TSV", "json", "jsonl", "lines.json", "parquet", "saved", "splits"]
)
def test_every_format_keeps_text_as_text(tmp_path, form):
    path, dataset = tmp_path / f"rows.{form}", datasets.Dataset.from_pandas(FRAME)
    {
        "TSV": lambda: FRAME.to_csv(path, sep="\t", index=False),
        "json": lambda: FRAME.to_json(path, orient="records", indent=2),
        "jsonl": lambda: FRAME.to_json(path, orient="records", lines=True),
        "lines.json": lambda: FRAME.to_json(path, orient="records", lines=True),
        "parquet": lambda: FRAME.to_parquet(path),
        "saved": lambda: dataset.save_to_disk(path),
        "splits": lambda: datasets.DatasetDict(train=dataset).save_to_disk(path),
    }[form]()
    assert read(path) == CLEAN


def test_a_hub_id_is_loaded_with_its_config_and_split(monkeypatch):
    rows = datasets.Dataset.from_dict({"text": ["x", "y"], "label": [1, 0]})
    hub = {
        ("owner/set", "en", "dev"): rows.cast_column(
            "label", datasets.ClassLabel(names=["no", "yes"])
        )
    }
    monkeypatch.setattr(
        datasets, "load_dataset", lambda name, config, split: hub[name, config, split]
    )
    assert [row.label for row in read("owner/set", data_config="en", data_split="dev")] == [
        "yes",
        "no",
    ]


QUESTION = Question("q", ["x", "y", "z"], 1)
TALK = Conversation(
    [{"role": "user", "content": "do\n\nit"}, {"role": "assistant", "content": "ok"}]
)
SHAPES = [
    ({"premise": "p", "hypothesis": "h", "label": 2}, LabelledText("p", "h", "2")),
    *(
        ({"ctx": "q", "endings": list("xyz"), "label": a}, QUESTION)
        for a in (1, "1", "B", "b", "y")
    ),
    ({"question": "q", "A": "x", "B": "y", "C": "z", "D": "", "answer": "B"}, QUESTION),
    ({"question": "q", "choices": "['x', 'y', 'z']", "answer": 1}, QUESTION),
    (
        {"question": "q", "choices": {"text": list("xyz"), "label": list("123")}, "answerKey": "2"},
        QUESTION,
    ),
    ({"instruction": "do", "context": "it", "response": "ok"}, TALK),
    ({"instruction": "do", "input": "it", "output": "ok"}, TALK),
    ({"prompt": "do\n\nit", "completion": "ok"}, TALK),
    ({"messages": TALK.turns}, TALK),
    ({"prompt": "do\n\nit", "completion": "ok", "label": True}, TALK),
    ({"prompt": "do\n\nit", "completion": "ok", "label": "geography"}, TALK),
    (
        {"question": "q", "choices": str(['say "x" "y"', "it's 'z' 'w'"]), "answer": 0},
        Question("q", ['say "x" "y"', "it's 'z' 'w'"], 0),
    ),
    (
        {"question": "q", **{c: c * 2 for c in "ABCDEFGHIJKL"}, "x": 0.5, "answer": "K"},
        Question("q", [c * 2 for c in "ABCDEFGHIJKL"], 10),
    ),
]


@pytest.mark.parametrize(("row", "expected"), SHAPES)
def test_the_usual_columns_are_found(written, row, expected):
    assert read(written([row])) == [expected]


def test_keys_name_other_columns_and_answer_forms(written):
    path = written([{"frage": "q", "one": "x", "two": "y", "three": "z", "right": 2}])
    keys = {"text_column": "Frage", "choices_column": "one,two,three", "label_column": "right"}
    assert read(path, **keys, answer_format="number") == [QUESTION]


LONG = "text,label\n" + "a,b\n" * 1023
BAD = {
    r"row 4: 'label' is empty": "text,label\na,b\n\nc,\n",
    r"row 3: 'label' is empty": "text,label\na,b\nc\n",
    r"row 2: it has 3 cells, and the header names 2": "text,label\nyes, please,b\n",
    r"row 1025: it has 3 cells": LONG + "c,d,e\n",
    r"must be in quotes": 'text,label\n"open,b\nc,d\n',
    r"not UTF-8": CSV.encode("cp1252"),
    r"or set encoding": CSV.encode("utf-16"),
    r"both named 'label'": "text,label,Label\na,b,c\n",
    r"'words', 'label'.*Set text-column": "words,label\na,b\n",
    r"is empty": "",
    r"row 1: the answer '3' is out of range.*count from 1": [
        {"ctx": "q", "endings": list("xyz"), "label": 3}
    ],
    r"'1' is ambiguous": [{"ctx": "q", "endings": ["1", "2"], "label": "1"}],
    r"none may be empty": [{"ctx": "q", "endings": ["", "y", "z"], "label": 0}],
    r"write it as JSON": [{"ctx": "q", "endings": "['x' 'y']", "label": 0}],
    r"skip a letter before D": [{"question": "q", "A": "x", "B": "y", "D": "z", "answer": "B"}],
    r"'label' rates each answer": [{"prompt": "q", "completion": "a", "label": False}],
    r"'Label' rates each answer": "prompt,completion,Label\nq,a,1\nq,b,0\n",
    r"holds a list": [{"text": ["b", "c"], "label": "a"}],
    r"an assistant's answer": [{"messages": TALK.turns[:1]}],
}


@pytest.mark.parametrize("message", BAD)
def test_a_bad_file_is_refused_with_its_cause(written, message):
    with pytest.raises(UserError, match=message):
        read(written(BAD[message]))


def test_a_broken_json_line_is_named(written):
    with pytest.raises(UserError, match="row 3: it is not a whole JSON object"):
        read(written('{"text": "a", "label": "b"}\n\n{"text": \n', "rows.jsonl"))


def test_skipped_and_truncated_rows_are_counted_aloud(run, written, caplog):
    rows = [
        *tiny.rows("classification", 30, 0),
        {"text": "", "label": "food"},
        {"text": "cat " * 99, "label": "FOOD"},
    ]
    folder = run(data=written(rows), skip_bad_rows=True, max_length=50, num_server_rounds=0)
    assert "1 bad rows skipped" in caplog.text and "row 31" in caplog.text
    assert "1 rows are truncated to 50 tokens" in caplog.text
    assert json.loads((folder.adapter_path / "labels.json").read_text()) == [
        "animal",
        "colour",
        "food",
    ]


def test_an_unknown_label_is_named_with_its_row(settings, written):
    path = written([{"text": "a", "label": "food"}, {"text": "b", "label": "colr"}])
    with pytest.raises(UserError, match=r"row 2: the label 'colr'.*Did you mean 'colour'"):
        prepare(settings(eval_data=path))


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("partitioner", ["dirichlet", "iid"])
def test_every_row_has_exactly_one_place(settings, partitioner, seed):
    data = prepare(
        settings(eval_data="", validation_fraction=0.1, partitioner=partitioner, seed=seed)
    ).data
    parts = [data.evaluation, data.validation, *map(data.training_rows, range(3))]
    assert sorted(np.concatenate([part.indices for part in parts])) == list(range(60))
    assert len(data.evaluation) == sum(len(data.evaluation_rows(k)) for k in range(3))


@pytest.mark.parametrize("drawn", [500, split.MAX_DRAWN_ROWS])
def test_a_smaller_beta_is_more_skewed(monkeypatch, drawn):
    monkeypatch.setattr(split, "MAX_DRAWN_ROWS", drawn)
    groups = np.repeat(np.arange(20), 100)

    def largest_share(beta):
        owners = split.draw_owners(groups, 5, beta, 1, seed=0)
        return np.mean([np.bincount(owners[groups == g]).max() / 100 for g in range(20)])

    assert largest_share(0.05) > 0.8 > largest_share(1.0) > 0.3 > largest_share(None)


def test_an_impossible_split_says_what_to_change(settings):
    with pytest.raises(UserError, match="Raise dirichlet-beta"):
        prepare(settings(num_clients=20, dirichlet_beta=0.001)).data.client_sizes()
    with pytest.raises(UserError, match="60 training rows are too few for 100 clients"):
        prepare(settings(num_clients=100)).data.client_sizes()


def test_natural_clients_are_the_values_of_a_column(settings):
    data = prepare(settings("instruction", partitioner="natural", partition_by="category")).data
    assert list(data.client_names.values()) == ["animal", "colour", "food"]
    assert list(data.training_rows(1).indices) == list(range(1, 60, 3))


def test_an_edited_file_is_read_again(settings, written):
    for count in (30, 33):
        path = written(tiny.rows("classification", count, 0))
        assert len(prepare(settings(data=path)).data.owners) == count


def test_the_split_works_beside_a_torchvision_without_video(monkeypatch):
    # GPU machines usually have one, and `datasets` then fails to format anything as NumPy.
    monkeypatch.setattr(datasets.config, "TORCHVISION_AVAILABLE", True)
    for name in ("torchvision", "torchvision.io"):
        monkeypatch.setitem(sys.modules, name, ModuleType(name))
    owners = split.draw_owners(np.arange(20) % 2, 2, None, 1, seed=0)
    assert np.bincount(owners).tolist() == [10, 10]


def test_each_sites_file_may_have_its_own_column_names(written, tmp_path):
    written("Body,kind\nred,colour\n", "sites/North.csv")
    written("note,text,label\ncat,wrong,animal\n", "sites/south.csv")
    written("text,label\nrice,food\n", "sites/west.csv")
    keys = {"text_column": "north=body, south=note", "label_column": {"north": "kind"}}
    rows = read(tmp_path / "sites", **keys)
    assert [row.text for row in rows] == ["red", "cat", "rice"] and rows[0].label == "colour"
    with pytest.raises(DataError, match="no file of data is named 'suoth'"):
        read(tmp_path / "sites", **keys | {"text_column": "north=body, suoth=note"})
    written("words,label\nsoup,food\n", "sites/x.csv")
    with pytest.raises(DataError, match="set it to 'x=COLUMN'"):
        read(tmp_path / "sites", **keys)
    assert read(written("a=b,label\ncat,animal\n"), text_column="a=b")[0].text == "cat"


def test_a_folder_of_files_gets_a_hint(run, written, tmp_path, caplog):
    for seed in (0, 2):
        written(tiny.rows("classification", 30, seed), f"sites/{seed}.jsonl")
    run(data=str(tmp_path / "sites"), num_server_rounds=0)
    assert "partitioner=files makes each a client" in caplog.text
