"""Using a run's result: with stock PEFT, through our commands, and exported."""

import json
import shutil
import subprocess
import sys
import tomllib

import pytest
import tiny
import torch
import transformers
from parts import ROOT
from peft import LoraConfig, get_peft_model

from subspace_fl.common.errors import UserError
from subspace_fl.strategies import strategy_names


def test_stock_peft_in_a_new_process_gives_the_final_loss(run):
    cases = [(task, family, "subspace-reg") for family, task in tiny.CASES]
    cases += [("multiple-choice", "roberta", name) for name in strategy_names()]
    folders = [
        run(
            task,
            f"run{number}",
            family=family,
            strategy=name,
            learning_rate=1e-2,
            max_local_examples=8,
        )
        for number, (task, family, name) in enumerate(cases)
    ]
    script = [
        sys.executable,
        ROOT / "tests/support/stock_scores.py",
        *(folder.path for folder in folders),
    ]
    losses = json.loads(subprocess.check_output(script))
    for case, folder, loss in zip(cases, folders, losses, strict=True):
        assert loss == pytest.approx(folder.metrics()[-1]["loss"], rel=1e-4), case


@pytest.mark.parametrize("task", tiny.TASKS)
def test_a_moved_run_evaluates_to_its_final_scores(run, command, tmp_path, task):
    base = tiny.save_model("llama" if task in tiny.WRITING else "roberta", tmp_path / "base")
    folder = run(task, model=base)
    data, final = folder.config().datasets.eval_data, folder.metrics()[-1]
    moved = shutil.move(folder.path, tmp_path / "moved")
    elsewhere = shutil.move(base, tmp_path / "elsewhere")
    with pytest.raises(UserError, match="--set model=FOLDER"):
        command("evaluate", moved, "--data", data)
    scores = json.loads(command("evaluate", moved, "--data", data, "--set", f"model={elsewhere}"))
    assert scores["rows"] == 16 and scores["loss"] == pytest.approx(final["loss"], rel=1e-6)


@pytest.mark.parametrize(
    ("family", "quantize"),
    [
        *((f, False) for f in ("roberta", "bert", "modernbert", "deberta-v2", "llama")),
        ("roberta", True),
        ("gpt2", True),
    ],
)
def test_an_exported_classifier_predicts_as_the_run_does(run, command, tmp_path, family, quantize):
    folder = run(family=family, learning_rate=1e-2, quantize=quantize)
    texts = ["the old cat", "007", "very small green one"]
    (tmp_path / "new.csv").write_text("\n".join(["Text", *texts]))
    ours = [
        json.loads(line)
        for line in command("predict", folder.path, "--data", tmp_path / "new.csv").splitlines()
    ]
    command("export", folder.path, tmp_path / "model")
    theirs = transformers.pipeline("text-classification", str(tmp_path / "model"), device="cpu")(
        texts
    )
    assert [row["row"] for row in ours] == [2, 3, 4]
    assert [row["label"] for row in ours] == [row["label"] for row in theirs]
    assert [row["probability"] for row in ours] == pytest.approx(
        [row["score"] for row in theirs], rel=1e-4
    )
    with pytest.raises(UserError, match="already exists"):
        command("export", folder.path, tmp_path / "model")


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_an_exported_chat_model_answers_as_the_run_does(run, command, tmp_path, family):
    folder = run("instruction", family=family, learning_rate=2e-2, rank=8, local_epochs=4)
    ours = json.loads(command("predict", folder.path, "the old cat", "--max-new-tokens", 12))
    command("export", folder.path, tmp_path / "model")
    chat = transformers.pipeline("text-generation", str(tmp_path / "model"), device="cpu")
    (theirs,) = chat(
        [{"role": "user", "content": "the old cat"}], max_new_tokens=12, do_sample=False
    )
    assert ours["response"] == theirs["generated_text"][-1]["content"] != ""


def test_an_exported_chooser_scores_as_the_run_does(run, command, tmp_path):
    folder = run("multiple-choice", family="roberta", learning_rate=1e-2)
    ours = json.loads(
        command("predict", folder.path, "cat", "--choice", "animal", "--choice", "old food")
    )
    command("export", folder.path, tmp_path / "model")
    model = transformers.AutoModelForMultipleChoice.from_pretrained(tmp_path / "model")
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "model")
    pairs = tokenizer([("cat", "animal"), ("cat", "old food")], padding=True, return_tensors="pt")
    chances = model(**{key: value[None] for key, value in pairs.items()}).logits[0].softmax(0)
    assert (ours["index"], ours["probability"]) == (
        chances.argmax(),
        pytest.approx(chances.max().item(), rel=1e-4),
    )


def test_a_run_starts_from_stock_pefts_adapter(run, command, model_folder, tmp_path):
    base = transformers.AutoModelForCausalLM.from_pretrained(model_folder("llama"))
    lora = LoraConfig(
        r=2, lora_alpha=3, use_rslora=True, target_modules=["q_proj"], init_lora_weights=False
    )
    stock = get_peft_model(base, lora)
    stock.save_pretrained(tmp_path / "stock")
    folder = run("instruction", init_adapter=str(tmp_path / "stock"), num_server_rounds=0)
    command("export", folder.path, tmp_path / "model")
    ours, ids = (
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "model"),
        torch.arange(9)[None],
    )
    torch.testing.assert_close(ours(ids).logits, stock(ids).logits, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("task", "shown"),
    list(
        zip(
            tiny.TASKS,
            (
                "label: '",
                "<|end|>⟧",
                "labels: ['animal'",
                "✓",
                "✗",
                "number: ",
                "</s>⟧",
                "/B-animal too/O",
            ),
            strict=True,
        )
    ),
)
def test_check_shows_a_row_the_clients_and_the_true_traffic(run, command, task, shown):
    folder = run(task, strategy="fedsvd")
    text, first = command("check", folder.config_path), folder.metrics()[1]
    assert shown in text and "most common" in text
    assert (
        f"{first['bytes_down'] / 1e3:.1f} kB down and {first['bytes_up'] / 1e3:.1f} kB up" in text
    )


@pytest.mark.parametrize(
    "arguments",
    [
        ["--help"],
        ["run", "--set", "muu=1"],
        ["check", "--set", "data=no.csv"],
        ["predict", "nowhere", "x"],
    ],
)
def test_help_and_early_errors_import_no_model_library(arguments):
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "subspace_fl", *arguments],
        capture_output=True,
        text=True,
    )
    assert done.returncode == (arguments != ["--help"])
    assert " torch" not in done.stderr and "Traceback" not in done.stderr


def test_version_and_help():
    def shown(*arguments):
        return subprocess.check_output([sys.executable, "-m", "subspace_fl", *arguments], text=True)

    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    assert shown("--version").split()[-1] == version
    assert "[required]" in (text := shown("evaluate", "--help")) and "\\[" not in text


def test_predict_lists_the_likeliest_classes_and_carries_ids(run, command, written):
    folder, data = run(), written("Ticket,ID,text\n007,a,the old cat\n=1+1,b,red\n")

    def predict(*flags):
        return list(map(json.loads, command("predict", folder.path, *flags).splitlines()))

    assert [row["id"] for row in predict("--data", data)] == ["a", "b"]
    found = predict("--data", data, "--id-column=ticket", "--top-k=5")
    assert [row["id"] for row in found] == ["007", "=1+1"]
    chances = [entry["probability"] for entry in found[0]["top"]]
    assert chances == sorted(chances, reverse=True) and sum(chances) == pytest.approx(1)
    assert found[0]["top"][0] == {key: found[0][key] for key in ("label", "probability")}
    assert len(predict("red", "--top-k=2")[0]["top"]) == 2
    with pytest.raises(UserError, match="no column 'tiket'"):
        predict("--data", data, "--id-column=tiket")
