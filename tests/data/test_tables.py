"""A file's rows are read as they were written, or refused by their number."""

import csv
import gzip
import json
import random
import uuid

import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet
import pytest
from parts import read

from subspace_fl.common.errors import UserError
from subspace_fl.data import chunks
from subspace_fl.tasks.base.texts import LabelledText

PIECES = [*",;|\t\"'\n \\#", '""', ", ", "\r\n", "    ", "NA", "007", "1.0", "é", "😀", "a", "null"]


def with_csv(path, rows, draw):
    options = {
        "delimiter": "\t" if path.suffix == ".tsv" else draw.choice(",;|"),
        "quoting": draw.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    }
    with path.open("w", newline="", encoding=draw.choice(["utf-8", "utf-8-sig"])) as file:
        writer = csv.DictWriter(file, list(rows[0]), **options)
        writer.writeheader()
        writer.writerows(rows)


def with_json(path, rows, draw):
    dumped = [json.dumps(row, ensure_ascii=draw.random() < 0.5) for row in rows]
    path.write_text("\n".join(dumped) if path.suffix == ".jsonl" else f"[{','.join(dumped)}]")


WRITERS = {
    "csv.csv": with_csv,
    "csv.tsv": with_csv,
    "json.json": with_json,
    "json.jsonl": with_json,
    "pandas.csv": lambda p, rows, draw: pd.DataFrame(rows).to_csv(p, index=draw.random() < 0.5),
    "pandas.tsv.gz": lambda p, rows, _: pd.DataFrame(rows).to_csv(p, sep="\t", index=False),
    "pandas.json": lambda p, rows, _: pd.DataFrame(rows).to_json(p, orient="records"),
    "pandas.jsonl.gz": lambda p, rows, _: pd.DataFrame(rows).to_json(
        p, orient="records", lines=True
    ),
    "pandas.parquet": lambda p, rows, _: pd.DataFrame(rows).to_parquet(p),
    "pandas.xlsx": lambda p, rows, _: pd.DataFrame(rows).to_excel(p),
}


@pytest.mark.parametrize("name", WRITERS)
def test_any_table_is_read_back_as_written(tmp_path, name):
    excel = name.endswith("xlsx")  # its XML holds no carriage return
    pieces = [piece for piece in PIECES if not (excel and "\r" in piece)]
    for seed in range(20 if excel else 150):
        draw = random.Random(seed)
        columns = draw.sample(["instruction", "response", "note"], 3)[: draw.choice([2, 3])]
        columns = list(dict.fromkeys([*columns, "instruction", "response"]))
        rows = []
        for _ in range(draw.randint(1, 12)):
            cells = [[*draw.choices(pieces, k=draw.randint(0, 6)), "word"] for _ in columns]
            texts = ["".join(draw.sample(cell, len(cell))) for cell in cells]
            rows.append(dict(zip(columns, texts, strict=True)))
        WRITERS[name](tmp_path / name, rows, draw)
        found = [[turn["content"] for turn in row.turns] for row in read(tmp_path / name)]
        assert found == [[row["instruction"], row["response"]] for row in rows], seed


def lines_with_stray_quotes(first, last, separator):
    texts = [f"row number {n}" for n in range(20)]
    texts[first], texts[last] = f'"{texts[first]}', f'{texts[last]}"'
    lines = [f"{text}{separator}{'ab'[n % 2]}\n" for n, text in enumerate(texts)]
    return texts, f"text{separator}label\n" + "".join(lines)


@pytest.mark.parametrize(("first", "last"), [(0, 19), (3, 4), (5, 7), (9, 2)])
def test_stray_quotes_swallow_no_row(written, first, last):
    for separator in ",;\t":
        texts, content = lines_with_stray_quotes(first, last, separator)
        path = written(content)
        if separator == "\t" and last - first not in (1, 2):  # beyond doubt, it does not quote
            assert [row.text for row in read(path)] == texts
            continue
        with pytest.raises(UserError, match=rf"row {first + 2}: a quote opens a cell"):
            read(path, skip_bad_rows=True)


def test_a_tsv_without_quoting_keeps_its_quotes(written):
    path = written('sentence\tlabel\n"Fine" she wrote\ta\n"all of it"\tb\n', "rows.tsv")
    assert [row.text for row in read(path)] == ['"Fine" she wrote', '"all of it"']


@pytest.mark.parametrize(
    ("message", "content"),
    [
        ("row 2: it has 2 cells", "text,label,note\nfine,x\nwell,then,y\n"),
        ("row 3: it is a second header", "text,label\na,x\nlabel,text\ny,b\n"),
        ("row 3: the answer '2'.*count from 1", "question,A,B,answer\nq,x,y,1\nr,x,y,2\n"),
    ],
)
def test_a_fault_that_touches_other_rows_cannot_be_skipped(written, message, content):
    with pytest.raises(UserError, match=message) as refusal:
        read(written(content), skip_bad_rows=True)
    assert "skip-bad-rows" not in str(refusal.value)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("long.csv", "text,label\na,x\nwell, then,y\n"),
        ("shifted into an empty cell.csv", "text,label,note\na,x,\nwell, then,y,\nb,,\n"),
        ("under no name.csv", "text,label,\na,x,\nwell, then,y\n"),
        ("quote.csv", 'text,label\na,x\n"Fine" she wrote,y\n'),
        ("cut.jsonl", '\n{"text": "a", "label": "x"}\n{"text": "b", "lab'),
        ("list.jsonl", '\n{"text": "a", "label": "x"}\n[1]'),
        ("deep.jsonl", '\n{"text": "a", "label": "x"}\n{"text": ' + "[" * 10_000),
    ],
    ids=lambda value: value[:30],
)
def test_a_malformed_row_is_named_or_skipped(written, name, content):
    with pytest.raises(UserError, match=r"row 3: .* set skip-bad-rows"):
        read(written(content, name))
    assert read(written(content, name), skip_bad_rows=True) == [LabelledText("a", "", "x")]


def test_an_unused_field_may_hold_anything(written, tmp_path):
    line = '{"id": 1%s, "when": NaN, "text": "cut \\ud83d", "label": "x"}' % ("0" * 40)
    assert read(written(line, "rows.jsonl")) == [LabelledText("cut \ufffd", "", "x")]
    columns = {
        "id": pa.array([uuid.UUID(int=1).bytes], pa.uuid()),
        "tags": pa.array([[("k", 1)]], pa.map_(pa.string(), pa.int8())),
        "when": pa.array([2**50], pa.timestamp("s")),
    }
    pyarrow.parquet.write_table(
        pa.table(columns | {"text": ["a"], "label": ["x"]}), tmp_path / "rows.parquet"
    )
    assert read(tmp_path / "rows.parquet") == [LabelledText("a", "", "x")]


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-16-be"])
def test_another_encoding_is_read_once_it_is_named(written, encoding):
    path = written(gzip.compress("text,label\ncafé,€\n".encode(encoding)), "rows.csv.gz")
    assert read(path, encoding=encoding) == [LabelledText("café", "", "€")]


def test_a_workbook_is_read_from_the_sheet_that_has_the_columns(tmp_path):
    book, path = openpyxl.Workbook(), tmp_path / "rows.xlsx"
    book.active.append(["About", "these tickets"])
    for row in (["March"], [], ["Text", "Label"], ["007", 1], [], [2.5, 0.0], ["no label"]):
        (book["rows"] if "rows" in book else book.create_sheet("rows")).append(row)
    book.save(path)
    assert read(path, skip_bad_rows=True) == [("007", "", "1"), ("2.5", "", "0")]
    with pytest.raises(UserError, match="row 7: 'Label' is empty"):
        read(path)
    book.copy_worksheet(book["rows"])
    book.save(path)
    with pytest.raises(UserError, match="the sheets 'rows', 'rows Copy'"):
        read(path)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("rows.csv.gz", gzip.compress(b"text,label\na,b\n")[:-9], "cannot be read"),
        ("rows.xlsx", "text,label", "cannot be read"),
        ("rows.parquet", "PAR1", "cannot be read"),
        ("rows.json", "[" * 10_000, "nested too deeply"),
        ("rows.json", '{"text": {"0": "a"}, "label": {"0": "x"}}', "orient='records'"),
        ("rows.csv", "question,choices,answer\nq," + "[" * 10_000 + ",0", "nested too deeply"),
        ("rows.csv", "text,label\n" + "a" * 20_000 + ",x", "line 2 has over 15,000 characters"),
        ("rows.jsonl", [{"ctx": "q", "endings": ["a"] * 257, "label": 0}], "the limit is 256"),
    ],
    ids=range(8),
)
def test_a_broken_or_oversized_file_is_named(written, monkeypatch, name, content, message):
    monkeypatch.setattr(chunks, "MAX_LINE_CHARACTERS", 15_000)
    with pytest.raises(UserError, match=rf"{name}.*{message}"):
        read(written(content, name))
