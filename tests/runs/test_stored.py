"""What was stored means what it meant: run folders of every format, and the cache."""

import json
import os
import shutil
import sys
import time
from pathlib import Path

import datasets
import pytest
import tiny
from parts import ROOT, prepare
from tokenizers import normalizers

from subspace_fl import experiment
from subspace_fl.common import cache, paths
from subspace_fl.common.errors import UserError
from subspace_fl.config import run_config
from subspace_fl.config.formats import History
from subspace_fl.model.lora import ModelSlot
from subspace_fl.model.pretrained import open_pretrained
from subspace_fl.runs import resuming
from subspace_fl.runs.folder import RunFolder, load_config
from subspace_fl.server.run import Run
from subspace_fl.strategies import FedAvg

FIXTURES = ROOT / "tests/fixtures"


@pytest.fixture
def stored(tmp_path, monkeypatch):
    """Copy a fixture's run to `stored`, beside its base model and its data."""

    def copy(name):
        monkeypatch.chdir(shutil.copytree(FIXTURES / "format-1", tmp_path / "copy"))
        Path("all.jsonl").write_text(
            Path("train.jsonl").read_text() + Path("eval.jsonl").read_text()
        )
        return RunFolder.open(Path(shutil.copytree(FIXTURES / name, "stored")))

    return copy


def losses(folder, key="loss"):
    return [row[key] for row in RunFolder(Path(folder)).metrics()]


@pytest.mark.parametrize(("version", "next_loss"), [(1, 1.1079427), (2, 1.184154)])
def test_a_stored_folder_opens_resumes_and_repeats(stored, command, version, next_loss):
    """`next_loss` is what the release that wrote the folder gave for one more round."""
    before = losses(stored(f"format-{version}/run").path)
    scores = command("evaluate", "stored", "--data=eval.jsonl", "-smodel=base", "-sdevice=cpu")
    assert json.loads(scores)["loss"] == pytest.approx(before[-1], rel=1e-5)

    keys = ["model=base", "data=train.jsonl", "eval-data=eval.jsonl", "device=cpu"]
    flags = [f"--set={key}" for key in (*keys, f"num-server-rounds={len(before)}")]
    command("run", "stored/config.toml", *flags, "--set=output-dir=again")
    command("run", *flags, "--set=output-dir=stored", "--set=resume=true")
    for name in ("again", "stored"):
        assert losses(name) == pytest.approx([*before, next_loss], rel=1e-5)
    assert Path("stored/report.html").exists()


@pytest.mark.parametrize(
    ("version", "next_losses"),
    [(1, [1.0728004, 1.0930644]), (2, [1.0793066, 1.12982]), (3, [1.3138902, 1.1434442])],
)
def test_a_stored_folder_resumes_on_its_own_held_out_rows(stored, command, version, next_losses):
    folder = stored(f"format-{version}/held-out")
    keys = ["model=base", "data=all.jsonl", "device=cpu", "num-server-rounds=2", "resume=true"]
    command("run", "--set=output-dir=stored", *(f"--set={key}" for key in keys))
    found = [losses(folder.path, key)[-1] for key in ("loss", "validation_loss")]
    assert found == pytest.approx(next_losses, rel=1e-5)
    assert RunFolder(folder.path).format == version


def test_a_stored_private_run_goes_on_with_its_plan_and_its_account(stored, command):
    folder = stored("format-4/private")  # stopped after the first of two rounds
    keys = ["model=base", "data=all.jsonl", "device=cpu", "resume=true"]
    command("run", "--set=output-dir=stored", *(f"--set={key}" for key in keys))
    assert losses(folder.path)[-1] == pytest.approx(1.5032998, rel=1e-4)
    assert losses(folder.path, "epsilon") == pytest.approx([0, 2.72, 3.99], abs=0.02)


@pytest.mark.parametrize(
    ("task", "next_loss"), [("preference", 0.5939229), ("regression", 1.200797)]
)
def test_a_stored_run_keeps_its_reference_scale_and_groups(
    tmp_path, monkeypatch, command, task, next_loss
):
    monkeypatch.chdir(shutil.copytree(FIXTURES / "format-5", tmp_path / "copy"))
    keys = ["model=base", f"data={task}.jsonl", "device=cpu", "num-server-rounds=2", "resume=true"]
    command("run", f"--set=output-dir={task}", *(f"--set={key}" for key in keys))
    assert losses(task)[-1] == pytest.approx(next_loss, rel=1e-4)


def test_a_stored_run_goes_on_from_its_fitted_head(stored, command):
    folder = stored("format-6/fitted")  # stopped before its first round
    keys = ["model=base", "data=all.jsonl", "device=cpu", "num-server-rounds=1", "resume=true"]
    command("run", "--set=output-dir=stored", *(f"--set={key}" for key in keys))
    assert losses(folder.path) == pytest.approx([0.841965, 0.878146], rel=1e-3)


def test_an_older_formats_defaults_fit_no_head(settings):
    recipe = experiment.prepare(settings(), History(5))[0]
    assert (recipe.schedule.classifier, recipe.lora.pooling) == ("skew-aware", "model")


def test_the_rows_that_an_older_run_trained_on_are_found_again(stored, run):
    folder = stored("format-2/held-out")
    here = folder.config_path.read_text().replace("/tmp/format-2", str(Path.cwd()))
    folder.config_path.write_text(here)
    keys = {"model": "base", "data": "all.jsonl", "eval_data": "", "eval_fraction": 0.999}
    trained = sum(count for _, _, count in folder.about["split"]["counts"])
    going_on = run(init_adapter="stored", num_server_rounds=1, num_clients=1, **keys)
    assert going_on.about["evaluation-rows"] == 24 - trained


def test_missing_keys_are_defaults_unless_the_file_is_an_older_runs(stored, tmp_path):
    old = stored("format-1/run").config_path
    assert load_config(old).schedule.classifier == "plain"
    assert (
        load_config(Path(shutil.copy(old, tmp_path))).schedule.classifier
        == run_config.DEFAULTS["classifier"]
    )


@pytest.mark.parametrize("name", ["format-1/run", "format-2/run", None])
def test_editing_config_toml_changes_no_result(stored, run, command, tmp_path, name):
    folder, base = (stored(name), ["-smodel=base"]) if name else (run(), [])
    before = command("predict", folder.path, "the old cat", *base)
    edited = folder.config().replace(lora_alpha=99, labels="x,y,z", max_length=8)
    folder.config_path.write_text(edited.to_toml())
    assert command("predict", folder.path, "the old cat", *base) == before
    command("export", folder.path, tmp_path / "model", *base)
    assert load_config(tmp_path / "model/training-config.toml").lora.lora_alpha == 16


def as_version_2_wrote_it(folder, **keys):
    about = json.loads(folder.about_path.read_text())
    about["config"] |= {key.replace("_", "-"): value for key, value in keys.items()}
    folder.about_path.write_text(json.dumps(about))


def test_a_list_that_is_written_in_another_way_is_no_change(run):
    keys = {"labels": "food,colour,animal", "num_server_rounds": 1}
    as_version_2_wrote_it(run(**keys, target_modules="query,value"), labels=keys["labels"])
    keys |= {"resume": True, "num_server_rounds": 2}
    assert len(run(**keys, target_modules=["query", "value"]).metrics()) == 3
    with pytest.raises(UserError, match="labels was"):
        run(**keys | {"labels": "colour,food,animal"}, target_modules="query,value")


def test_an_older_deployment_resumes_without_the_columns_that_it_set(settings, tmp_path, caplog):
    def prepared(**keys):
        config = settings(data="demo", eval_data="", labels="a,b", epsilon="none", **keys)
        folder = RunFolder(tmp_path / "run")
        return Run(config, folder, FedAvg(), ModelSlot(), simulated=False)

    with pytest.raises(UserError, match="text-column is for simulations"):
        prepared(text_column="body")
    first = prepared()
    first.folder.path.mkdir()
    inputs = resuming.Inputs(None, first.model.fingerprint, {})
    resuming.begin(first.folder, first.recipe.config, inputs, 0)
    as_version_2_wrote_it(first.folder, text_column="body", labels="a,b")
    assert prepared(text_column="body").briefing.config["text-column"] == ""
    assert "began with text-column='body'" in caplog.text
    with pytest.raises(UserError, match="text-column is for simulations"):
        prepared(text_column="other")


def test_a_run_resumes_with_other_min_replies_but_not_from_another_adapter(run):
    one, other = (str(run(name=f"seed{seed}", seed=seed).path) for seed in (1, 2))
    run(init_adapter=one)
    moved = shutil.move(one, f"{one}-moved")
    assert (
        len(run(init_adapter=moved, resume=True, min_replies=1, num_server_rounds=3).metrics()) == 4
    )
    for changed in (other, ""):
        with pytest.raises(UserError, match=r"Cannot resume.*init-adapter"):
            run(init_adapter=changed, resume=True, num_server_rounds=4)


def test_a_run_is_not_reused_once_its_outside_method_has_changed(run, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    (tmp_path / "own_step.py").write_text("STEP = 1")
    (tmp_path / "own_method.py").write_text(
        "from own_step import STEP\nfrom subspace_fl.strategies import FedAvg\n"
        "class Own(FedAvg): pass"
    )
    for _ in range(2):
        run(strategy="own_method:Own", resume=True)
    (tmp_path / "own_step.py").write_text("STEP = 2")
    with pytest.raises(UserError, match="the strategy's code has changed"):
        run(strategy="own_method:Own", resume=True)


def cut_short(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


@pytest.mark.parametrize(
    ("name", "use"),
    [
        *((name, "resume") for name in ("checkpoint.safetensors", "run.json", "trained-rows.npy")),
        *((name, "report") for name in ("checkpoint.safetensors", "run.json")),
        *((f"adapter/{n}", "predict") for n in ("adapter_model.safetensors", "tokenizer.json")),
        *((f"adapter/{n}", "start") for n in ("adapter_model.safetensors", "adapter_config.json")),
    ],
)
def test_a_file_that_was_cut_short_is_named(run, command, name, use):
    folder = run(num_server_rounds=1)
    cut_short(folder.path / name)
    with pytest.raises(UserError, match=f"{name} is damaged"):
        {
            "resume": lambda: run(resume=True),
            "report": lambda: command("report", folder.path),
            "predict": lambda: command("predict", folder.path, "cat"),
            "start": lambda: run(name="next", init_adapter=str(folder.path)),
        }[use]()


def test_resuming_a_finished_run_writes_its_adapter_again(run):
    folder = run()
    whole = folder.weights_path.read_bytes()
    cut_short(folder.weights_path)
    assert run(resume=True).weights_path.read_bytes() == whole


@pytest.fixture
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("SUBSPACE_FL_CACHE", str(tmp_path / "cache"))
    return paths.cache_folder()


def tokens(config):
    data = prepare(config).data
    return [row.ids[0].tolist() for row in data.rows], data.owners.tolist()


@pytest.mark.parametrize(
    "name", ["tokens.bin", "index.npz", "about.json", "owners.npy", cache.CHECKSUMS]
)
def test_a_damaged_cache_entry_is_built_again(settings, own_cache, name):
    before = tokens(settings())
    assert [cut_short(path) for path in own_cache.glob(f"*/{name}")]
    assert tokens(settings()) == before


def test_the_cache_follows_every_rule_of_the_tokenizer(settings, tmp_path):
    base, found = tiny.save_model("gpt2", tmp_path / "base"), []
    tokenizer = tiny.tokenizer("gpt2")
    for change in (
        lambda: None,
        lambda: setattr(tokenizer, "eos_token", "<|end|>"),
        lambda: setattr(tokenizer.backend_tokenizer, "normalizer", normalizers.Replace("e", "o")),
    ):
        change()
        tokenizer.save_pretrained(base)
        open_pretrained.cache_clear()
        found.append(repr(tokens(settings("instruction", model=base))))
    assert len(set(found)) == 3


def test_a_data_set_is_known_by_its_content(settings, tmp_path):
    found = []
    for seed in (0, 2):
        dataset = datasets.Dataset.from_list(tiny.rows("classification", 30, seed))
        dataset._fingerprint = "the same"
        dataset.save_to_disk(tmp_path / "saved")
        found.append(tokens(settings(data=str(tmp_path / "saved"))))
    assert found[0] != found[1]


def test_replaced_and_long_unused_entries_go_but_not_from_under_a_run(settings, written, own_cache):
    old = [own_cache / name for name in ("0" * 32, "someone else's")]
    for folder in old:
        folder.mkdir()
        os.utime(folder, (time.time() - 15 * 24 * 3600,) * 2)
    runs = [
        prepare(settings(data=written(tiny.rows("classification", n, 0)))) for n in (30, 31, 32)
    ]
    assert [folder.exists() for folder in old] == [False, True]
    assert len(list(own_cache.glob("*/tokens.bin"))) == 2  # data and eval-data
    assert runs[0].data.rows[29].ids[0].tolist() == runs[2].data.rows[29].ids[0].tolist()
