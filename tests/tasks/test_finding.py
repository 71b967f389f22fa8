"""Which task a file's columns are read as, and the forms that each task's rows may have."""

import json

import datasets
import pandas as pd
import pytest
import tiny
from parts import prepare, read

from subspace_fl.common.errors import UserError
from subspace_fl.config.run_config import parse
from subspace_fl.data.reader import find_task


def task_of(location, **keys):
    config = parse({}).replace(data=location, **keys)
    return find_task(config.datasets, config.reading)


@pytest.mark.parametrize("form", ["jsonl", "csv", "parquet"])
@pytest.mark.parametrize("task", tiny.TASKS)
def test_every_task_is_found_and_read_alike_in_every_format(written, tmp_path, task, form):
    clean = read(source := written(rows := tiny.rows(task, 30, seed=0)))
    if form != "jsonl":
        source = str(tmp_path / f"rows.{form}")
        getattr(pd.DataFrame(rows), f"to_{form}")(source)
    assert task_of(source) == task and read(source) == clean
    assert read(written([row.as_columns() for row in clean], "again.jsonl"), task=task) == clean


@pytest.mark.parametrize(
    ("content", "named"),
    [
        ("text,stars\na,1\nb,5\n", "classification data; set task='regression' or task='text'"),
        ("text,kategorie\na,x\nb,y\n", "Set label-column.*task='text'"),
        ("text,label\na,bill|late\nb,card|lost\n", "classification or as multi-label"),
        ("prompt,chosen,rejected,response\na,b,c,b\n", "instruction or as preference"),
        (
            [{"text": "a", "label": "x", "tokens": ["a"], "ner_tags": ["O"]}],
            "classification or as token-classification",
        ),
    ],
    ids=range(5),
)
def test_where_two_readings_fit_both_are_named(written, content, named):
    with pytest.raises(UserError, match=named):
        task_of(written(content))


@pytest.mark.parametrize(
    ("content", "task"),
    [
        ("text,label,score\na,1,0.25\nb,0,0.5\n", "classification"),
        ("text,label,spam,late\na,x,0,1\nb,y,1,1\n", "classification"),
        ("text,label\n" + "".join(f"t{n},{n % 77}\n" for n in range(200)), "classification"),
        ('text,label\na,"Food, drink"\nb,Travel\n', "classification"),
        ("sentence1;sentence2;score\na;b;4,2\nc;d;0,25\n", "regression"),
        ("text,price\n" + "".join(f"t{n},{n}00\n" for n in range(20)), "regression"),
        ("question,answer,score,tags\na,b,0.5,x|y\nc,d,0.25,y\n", "instruction"),
        ("text,label,tags\na,x,p|q\nb,y,q\n", "classification"),
        ("id,Title,text\n1,a,b\n", "text"),
    ],
    ids=range(9),
)
def test_similar_files_are_told_apart(written, content, task):
    assert task_of(written(content)) == task


@pytest.mark.parametrize(
    "content",
    [
        "text,labels\none,p|q\ntwo,\nthree,q\n",
        'Text,Tags\none,"p, q"\ntwo,\nthree,q\n',
        "text,tags\none,p; q;\ntwo, \nthree,q\n",
        "text,labels\none,\"['p', 'q']\",\ntwo,[],\nthree,['q'],\n",
        "id,text,p,q,year\n0,one,1,1.0,2020\n1,two,0,0.0,2021\n2,three,0,1.0,2022\n",
        "Export\n\ntext;p;q\none;x;TRUE\ntwo;;false\nthree;;Yes\n",
        [{"text": t, "p": t == "one", "q": t != "two"} for t in ("one", "two", "three")],
    ],
    ids=range(7),
)
def test_lists_of_labels_in_any_form(written, content):
    assert [row.label for row in read(written(content))] == [["p", "q"], [], ["q"]]


@pytest.mark.parametrize(
    ("task", "content", "reason"),
    [
        ("auto", "text,p,q\n" + "t,0,1\n" * 9 + "u,2,1\n", "row 11: 'p' is '2', where 0 or 1"),
        ("auto", [{"text": "t", "labels": [0, 1, 0]}], "a list of 0 and 1"),
        ("auto", 'text,tags\nt,"Food, drink|Travel"\nu,"Food, drink"\n', "both as one label and"),
        ("auto", 'text,score\nt,0.5\nu,"1,250"\n', "may mark thousands"),
        ("regression", "text,score\nt,0.5\nu,n/a\n", "row 3: 'n/a' is not a number"),
        ("regression", "text,score\nt,0.5\nu,inf\n", "row 3: 'inf' is not a number"),
        ("auto", "text,score\na,0.5\nb,2\nc,1.25\nTotal,3.75\n", "row 5: its number is the total"),
        ("regression", "text,score\nt,2\nu,2\n", "two different numbers"),
        ("auto", [{"tokens": ["a", "b"], "ner_tags": ["O"]}], "2 words and 1 tags"),
        ("auto", [{"tokens": ["a", "b"], "ner_tags": [0, 3]}], "its tags are numbers"),
        ("auto", [{"chosen": "a", "rejected": "b"}], "no prompt before its answers"),
        ("auto", [{"prompt": "a", "chosen": "b", "rejected": " "}], "'rejected' is empty"),
    ],
    ids=range(12),
)
def test_a_bad_row_is_named(settings, written, task, content, reason):
    with pytest.raises(UserError, match=reason):
        prepare(settings(family="llama", data=written(content), eval_data="").replace(task=task))


def test_a_class_label_names_tags_and_gives_their_order(settings, tmp_path):
    names, rows = ["O", "B-x", "I-x", "B-unseen"], [(["a", f"{n}"], [n % 3, 0]) for n in range(30)]
    features = {"tokens": datasets.List(datasets.Value("string"))}
    features["ner_tags"] = datasets.List(datasets.ClassLabel(names=names))
    columns = dict(zip(features, zip(*rows, strict=True), strict=True))
    saved = datasets.Dataset.from_dict(columns, datasets.Features(features))
    saved.to_parquet(tmp_path / "rows.parquet")
    saved.save_to_disk(tmp_path / "saved")
    for source in ("rows.parquet", "saved"):
        data = prepare(settings(data=str(tmp_path / source), eval_data="")).data
        assert data.labels == names
        assert [row.tags.tolist() for row in data.rows] == [tags for _, tags in rows]


def test_a_preference_is_the_same_as_text_and_as_chats(written):
    def said(role, text):
        return [{"role": role, "content": text}]

    asked, good, bad = said("user", "why"), said("assistant", "[1] so"), said("assistant", "no")
    forms = [
        {"question": "why", "chosen": "[1] so", "rejected": "no"},
        {"prompt": asked, "chosen": good, "rejected": bad},
        {"chosen": asked + good, "rejected": asked + bad},
        {"prompt": "why", "chosen": json.dumps(asked + good), "rejected": asked + bad},
    ]
    found = [read(written([form])) for form in forms]
    assert all(rows == found[0] for rows in found) and [found[0][0].chosen] == good
    for form in forms[:2]:  # as `predict` reads them
        assert read(written([form]), task="preference", labelled=False) == [found[0][0].prompt]
    with pytest.raises(UserError, match="differ before their last answer"):
        read(written([{"chosen": asked + good, "rejected": said("user", "how") + bad}]))


def test_a_txt_file_is_passages_and_is_no_table(written, tmp_path):
    book = "\n\n".join(f"paragraph {n}, of text\n  {'word ' * 100}end" for n in range(40))
    passages = read(written(book.replace("\n", "\r\n").encode("utf-8-sig"), "books/one.txt"))
    assert len(passages) == 10 and "\n\n".join(row.text for row in passages) == book
    assert task_of(str(tmp_path / "books")) == "text"
    written("text,label\na,b\n", "books/rows.csv")
    assert len(read(tmp_path / "books")) == 1
    with pytest.raises(UserError, match=r"raw text. Save classification data as"):
        read(tmp_path / "books/one.txt", task="classification")
    with pytest.raises(UserError, match="a table's header"):
        read(written("text\tlabel\na\tb\n", "table.txt"))


@pytest.mark.parametrize("task", sorted({*tiny.TASKS} - {"instruction", "multiple-choice"}))
def test_the_default_split_is_skewed(settings, written, task):
    rows = written(tiny.rows(task, 600, seed=0))
    data = prepare(settings(task, data=rows, eval_data="", num_clients=10)).data
    counts = data.label_mix()[1]
    gaps = abs(counts / counts.sum(1, keepdims=True) - counts.sum(0) / counts.sum()).sum(1) / 2
    assert data.partitioner == "dirichlet" and gaps.mean() > 0.3
