"""Each task's scores against the library that people use for it, and its export against itself."""

import json
import math
import random
import shutil

import datasets
import numpy as np
import pytest
import tiny
import torch
import transformers
from parts import read
from peft import PeftModel
from scipy import stats
from seqeval import metrics as seqeval
from seqeval.metrics.sequence_labeling import get_entities
from sklearn import metrics
from sklearn.preprocessing import MultiLabelBinarizer

from subspace_fl.common.errors import UserError
from subspace_fl.tasks.base.windows import windows
from subspace_fl.tasks.preference import Preference
from subspace_fl.tasks.token_classification import entities
from subspace_fl.training import private

LEARNS = {"learning_rate": 1e-2, "local_epochs": 4, "rank": 8}


@pytest.fixture
def predictions(command):
    def of(folder, *flags):
        lines = command(
            "predict", folder.path, "--data", folder.config().datasets.eval_data, *flags
        )
        return list(map(json.loads, lines.splitlines()))

    return of


@pytest.fixture
def exported(command, tmp_path):
    def pipeline(folder, kind):
        command("export", folder.path, tmp_path / "model")
        return transformers.pipeline(kind, str(tmp_path / "model"), device="cpu")

    return pipeline


@pytest.mark.parametrize("prefixes", ["BI", "I", "BIES"])
def test_entities_are_seqevals_also_of_tags_out_of_order(prefixes):
    draw, tags = random.Random(0), ["O", *(f"{p}-{k}" for p in prefixes for k in ("x", "y-z"))]
    for _ in range(300):
        row = draw.choices(tags, k=draw.randint(1, 9))
        ours = [(kind, i, j - 1) for kind, i, j in entities.spans(list(map(entities.parts, row)))]
        assert ours == get_entities(row)


def test_windows_score_each_token_once_and_with_context():
    for length, room, before, after in np.random.default_rng(0).integers(
        [1, 8, 0, 0], [60, 20, 3, 3], (200, 4)
    ):
        scored = []
        for window, own in windows(length, room, before, after):
            places = np.arange(length)[window][own]
            assert len(own) <= room and places[0] - window.start == min(before, places[0])
            scored += places.tolist()
        assert scored == list(range(length))


@pytest.mark.parametrize("max_length", [0, 10])
def test_entity_scores_are_seqevals_also_across_windows(run, predictions, max_length):
    folder = run("token-classification", max_length=max_length, num_server_rounds=5, **LEARNS)
    right = [row["ner_tags"] for row in tiny.rows("token-classification", 16, seed=1)]
    said, final = predictions(folder), folder.metrics()[-1]
    report = seqeval.classification_report(right, [row["tags"] for row in said], output_dict=True)
    assert 0 < final["f1"] == pytest.approx(report["micro avg"]["f1-score"])
    assert final["precision"] == pytest.approx(report["micro avg"]["precision"])
    assert final["macro_f1"] == pytest.approx(report["macro avg"]["f1-score"])
    for kind, own in final["by_class"].items():
        assert (own["rows"], own["f1"]) == pytest.approx(
            (report[kind]["support"], report[kind]["f1-score"])
        )
    assert not any("truncated" in row for row in said)
    assert (folder.metrics()[1]["examples"] > 4 * 60) == bool(max_length)


@pytest.mark.parametrize("family", ["roberta", "gpt2"])
def test_an_exported_tagger_tags_as_the_run_does(run, predictions, exported, family):
    folder = run("token-classification", family=family, **LEARNS)
    stock = exported(folder, "token-classification")
    for row in predictions(folder):
        inputs = stock.tokenizer(" ".join(row["tokens"]), return_tensors="pt")
        firsts = [inputs.word_ids().index(word) for word in range(len(row["tokens"]))]
        picks = stock.model(**inputs).logits[0, firsts].argmax(1).tolist()
        assert [stock.model.config.id2label[pick] for pick in picks] == row["tags"]


def test_odd_words_keep_their_tags(run, written, predictions):
    rows = tiny.rows("token-classification", 40, 0)
    odd = [{"tokens": ["", "\u200b", "q" * 999, "cat"], "ner_tags": ["O", "O", "O", "B-animal"]}]
    keys = {"data": written(rows), "eval_data": written(odd, "odd.jsonl"), "max_length": 16}
    assert len(predictions(run("token-classification", **keys))[0]["tags"]) == 4


@pytest.mark.parametrize("family", ["bert", "llama"])
def test_multi_label_scores_are_scikit_learns(run, predictions, exported, family):
    folder, rows = run("multi-label", family=family, **LEARNS), tiny.rows("multi-label", 16, 1)
    said, final = predictions(folder, "--top-k=4"), folder.metrics()[-1]
    binarise = MultiLabelBinarizer(classes=folder.config().reading.labels).fit_transform
    right, picked = (binarise([row["labels"] for row in some]) for some in (rows, said))
    assert 0 < final["f1"] == pytest.approx(metrics.f1_score(right, picked, average="micro"))
    assert final["macro_f1"] == pytest.approx(metrics.f1_score(right, picked, average="macro"))
    stock = exported(folder, "text-classification")([row["text"] for row in rows], top_k=None)
    for ours, theirs in zip(said, stock, strict=True):
        expected = pytest.approx({own["label"]: own["score"] for own in theirs}, abs=1e-4)
        assert {own["label"]: own["probability"] for own in ours["top"]} == expected


@pytest.mark.parametrize("family", ["bert", "llama"])
def test_regression_scores_are_scipys(run, predictions, exported, family):
    folder, rows = run("regression", family=family, **LEARNS), tiny.rows("regression", 16, 1)
    right, said = [row["label"] for row in rows], [row["value"] for row in predictions(folder)]
    expected = {
        "rmse": metrics.root_mean_squared_error(right, said),
        "pearson": stats.pearsonr(right, said)[0],
        "spearman": stats.spearmanr(right, said)[0],
    }
    assert {key: folder.metrics()[-1][key] for key in expected} == pytest.approx(expected, rel=1e-4)
    stock = exported(folder, "text-classification")([row["text"] for row in rows])
    assert [row["score"] for row in stock] == pytest.approx(said, abs=0.02)
    for summed in (False, True):
        keys = {"evaluation": "federated", "secure_sum": summed, "num_server_rounds": 0, "rank": 8}
        keys |= {"init_adapter": str(folder.path), "label_range": "0,50"}
        (found,) = run("regression", str(summed), family=family, **keys).metrics()
        assert "spearman" not in found
        assert all(found[k] == pytest.approx(expected[k], rel=1e-4) for k in ("rmse", "pearson"))


def test_a_regression_is_the_same_on_any_scale(run, written):
    def final(name, factor, shift, **keys):
        rows = tiny.rows("regression", 60, seed=0)
        data = written([row | {"label": factor * row["label"] + shift} for row in rows])
        return run("regression", name, data=data, eval_data="", **keys).metrics()[-1]

    plain, large, small = final("a", 1, 0), final("b", 1e6, -3e9), final("c", 1e-7, 0.5)
    assert [large["rmse"] / 1e6, small["rmse"] / 1e-7] == pytest.approx([plain["rmse"]] * 2, 0.02)
    with pytest.raises(UserError, match="no bias"):
        final("d", 1, 1e5, family="llama")


def test_a_long_document_has_transformers_loss_on_every_token(run, written, command, exported):
    long = [
        {"text": " ".join(row["text"] for row in tiny.rows("text", 9, seed))} for seed in (4, 5)
    ]
    folder = run("text", eval_data=written(long, "long.jsonl"), max_length=16, **LEARNS)
    stock, losses = exported(folder, "text-generation"), []
    for row in long:
        ids = torch.tensor([stock.tokenizer.encode(row["text"] + "</s>")])
        for window in (ids[:, start : start + 16] for start in range(0, ids.shape[1] - 1, 15)):
            losses += [stock.model(window, labels=window).loss.item()] * (window.shape[1] - 1)
    assert folder.metrics()[-1]["perplexity"] == pytest.approx(math.exp(np.mean(losses)), rel=1e-4)
    ours = json.loads(command("predict", folder.path, "old cat", "--max-new-tokens=6"))
    (theirs,) = stock("old cat", max_new_tokens=6, do_sample=False, return_full_text=False)
    assert ours["continuation"] == theirs["generated_text"] != ""


def test_preference_scores_are_trls_against_the_starting_adapter(run, command, tmp_path):
    from trl import DPOConfig, DPOTrainer

    start = run("instruction", "start", family="gpt2", **LEARNS)
    keys = {"family": "gpt2", "init_adapter": str(start.path), "dpo_beta": 0.3, "rank": 8}
    folder = run("preference", **keys)

    def merged(source):
        base = transformers.AutoModelForCausalLM.from_pretrained(source.config().basics.model)
        return PeftModel.from_pretrained(base, source.adapter_path).merge_and_unload()

    tokenizer = transformers.AutoTokenizer.from_pretrained(folder.adapter_path)
    roles = {"prompt": "user", "chosen": "assistant", "rejected": "assistant"}
    rows = datasets.Dataset.from_list(
        [
            {key: [{"role": role, "content": row[key]}] for key, role in roles.items()}
            for row in tiny.rows("preference", 16, seed=1)
        ]
    )
    options = DPOConfig(tmp_path / "trl", beta=0.3, use_cpu=True, bf16=False, report_to=[])
    trainer = DPOTrainer(
        merged(folder),
        merged(start),
        options,
        train_dataset=rows,
        processing_class=tokenizer,
        eval_dataset=rows,
    )
    trainer.evaluate()
    theirs = trainer.state.log_history[-1]
    names = {
        "loss": "loss",
        "reward_accuracy": "rewards/accuracies",
        "reward_margin": "rewards/margins",
    }
    expected = pytest.approx({ours: theirs[f"eval_{name}"] for ours, name in names.items()}, 1e-3)

    shutil.rmtree(start.path)  # the run has its own copy
    data = folder.config().datasets.eval_data
    for found in (
        folder.metrics()[-1],
        json.loads(command("evaluate", folder.path, "--data", data)),
    ):
        assert {name: found[name] for name in names} == expected
    assert folder.metrics()[0]["reward_margin"] == pytest.approx(0, abs=1e-5)


@pytest.mark.parametrize("summed", [False, True])
def test_the_reference_is_scored_once_and_survives_a_resume(run, monkeypatch, summed):
    measured, measure = [], private.measure_apart
    monkeypatch.setattr(
        private, "measure_apart", lambda *of: measured.append(len(of[2])) or measure(*of)
    )
    start = run("instruction", "start", seed=int(summed))
    keys = {"init_adapter": str(start.path), "secure_sum": summed, "evaluation": "federated"}
    whole = run("preference", "whole", num_server_rounds=3, **keys)
    run("preference", num_server_rounds=1, **keys)
    shutil.rmtree(start.path)
    assert run("preference", num_server_rounds=3, resume=True, **keys).metrics() == whole.metrics()
    assert sum(measured) == 60 + 16


@pytest.mark.parametrize("prompt", [3, 300])
def test_two_answers_keep_one_prompt_however_they_are_cut(written, prompt):
    rows = read(written([{"prompt": " cat" * prompt, "chosen": "red", "rejected": " dog" * 300}]))
    (example,) = Preference(tiny.tokenizer("llama"), 64, causal=True).encode(rows)
    first, second = (ids[~marks].tolist() for ids, marks in zip(*example[:2], strict=True))
    assert first == second and example.truncated and len(example.ids[1]) == 64


@pytest.mark.parametrize("family", tiny.ENCODER_DECODERS)
def test_an_exported_encoder_decoder_answers_as_the_run_does(
    run, command, predictions, tmp_path, family
):
    folder = run("instruction", family=family, max_new_tokens=8, **LEARNS)
    command("export", folder.path, tmp_path / "model")
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(tmp_path / "model")
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "model")
    said = [row["response"] for row in predictions(folder, "--max-new-tokens=8")]
    for ours, row in zip(said, tiny.rows("instruction", 16, seed=1), strict=True):
        (ids,) = model.generate(
            **tokenizer(row["instruction"], return_tensors="pt"), max_new_tokens=8
        )
        assert ours == tokenizer.decode(ids, skip_special_tokens=True)
    assert any(said) and folder.metrics()[-1]["generated"] == 16
    with pytest.raises(UserError, match="serves only task='instruction'"):
        run("preference", "other", family=family)
