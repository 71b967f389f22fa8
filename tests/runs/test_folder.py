"""A run's folder: what it holds, that it repeats, and that nothing in it is ever lost."""

import errno
import json
import math
import multiprocessing
import os
import random
import signal
import time
from pathlib import Path

import pytest
import tiny
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from subspace_fl.common.errors import UserError
from subspace_fl.config import run_config
from subspace_fl.runs.folder import RunFolder, inherit, load_config
from subspace_fl.server import diagnostics
from subspace_fl.server_app import run_in_process


def test_metrics_cover_every_round_from_zero(run):
    metrics = run().metrics()
    assert [row["round"] for row in metrics] == [0, 1, 2]
    keys = (*diagnostics.KEYS, "penalty_gradient_share")
    assert all(metrics[0][key] is None and metrics[2][key] is not None for key in keys)


def test_the_saved_config_repeats_the_run_and_another_seed_does_not(run, tmp_path):
    first = run(eval_data="", lora_dropout=0.1, fraction_train=0.67)
    saved = load_config(first.config_path)
    assert saved.given.keys() == run_config.DEFAULTS.keys()
    again = run_in_process(saved.replace(output_dir=str(tmp_path / "again")), report=False)
    other = run_in_process(saved.replace(output_dir=str(tmp_path / "other"), seed=43), report=False)
    assert RunFolder(again).metrics() == first.metrics() != RunFolder(other).metrics()


@pytest.mark.parametrize("task", tiny.TASKS)
def test_federated_evaluation_equals_central(run, task):
    central = run(task, "central", fraction_train=0.67).metrics()
    federated = run(task, "federated", fraction_train=0.67, evaluation="federated").metrics()
    assert [row["loss"] for row in federated] == pytest.approx(
        [row["loss"] for row in central], rel=1e-5
    )
    assert sum(client["rows"] for client in federated[-1]["by_client"].values()) == 16


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"data": "/no/such/rows.csv"}, "no data file at /no/such/rows.csv"),
        ({"model": "/no/such/model"}, "model '/no/such/model'"),
        ({"text_column": "txt"}, "no column 'txt'. Did you mean 'text'"),
        ({"partition_by": "lable"}, "Did you mean 'label'"),
        ({"target_modules": "quary"}, "Did you mean 'query'"),
        ({"rank": 33}, "narrowest LoRA layer is 32"),
        ({"max_length": 601}, "takes 600"),
        ({"labels": "animal,colour"}, "row 3: the label 'food'"),
        ({"strategy": "no.such:Method"}, "cannot be imported"),
    ],
)
def test_bad_input_stops_the_run_and_leaves_no_folder(run, tmp_path, change, message):
    with pytest.raises(UserError, match=message):
        run(**change)
    assert not (tmp_path / "run").exists()


def test_nothing_is_overwritten(run, tmp_path):
    before = run().metrics()
    with pytest.raises(UserError, match="already holds a run"):
        run(seed=1)
    assert RunFolder(tmp_path / "run").metrics() == before
    with pytest.raises(UserError, match="not empty"):
        run(name=".", resume=True)


def test_two_runs_cannot_share_a_folder(run, settings, tmp_path):
    with (
        RunFolder.claim(settings(output_dir=str(tmp_path / "run")).output),
        pytest.raises(UserError, match="Another run"),
    ):
        run(resume=True)


def test_resuming_refuses_another_experiment_by_name(run, tmp_path):
    data = tiny.write_jsonl(tmp_path / "rows.jsonl", tiny.rows("classification", 60, 0))
    before = run(data=data).metrics()
    for change, message in (
        ({"mu": 9}, "mu was 0.05 and is now 9.0"),
        ({"num_server_rounds": 1}, "below the 2 rounds"),
        (
            {"model": tiny.save_model("bert", tmp_path / "other", seed=1)},
            "is not the one that the run began with",
        ),
    ):
        with pytest.raises(UserError, match=message):
            run(data=data, resume=True, **change)
    tiny.write_jsonl(tmp_path / "rows.jsonl", tiny.rows("classification", 60, 5))
    with pytest.raises(UserError, match="the content of data has changed"):
        run(data=data, resume=True)
    assert RunFolder(tmp_path / "run").metrics() == before


def test_resuming_needs_only_the_folder(run):
    folder = run(mu=0.5)
    keys = {"output-dir": str(folder.path), "resume": True, "num-server-rounds": 3}
    run_in_process(inherit(run_config.parse(keys)), report=False)
    assert folder.metrics() == run(name="whole", mu=0.5, num_server_rounds=3).metrics()


def test_a_second_run_in_one_process_sees_an_edited_file(run, tmp_path):
    for size in (30, 45):
        data = tiny.write_jsonl(tmp_path / "rows.jsonl", tiny.rows("classification", size, 0))
        assert run(name=f"run{size}", data=data).metrics()[1]["examples"] == size


def test_twenty_kills_at_random_moments_change_nothing(run, settings, tmp_path):
    keys = {
        "num_server_rounds": 150,
        "lora_dropout": 0.1,
        "fraction_train": 0.67,
        "max_local_examples": 8,
    }
    started = time.monotonic()
    whole = run(name="whole", **keys)
    round_seconds = (time.monotonic() - started) / 150
    resuming = settings(output_dir=str(tmp_path / "killed"), resume=True, **keys)
    killed, moments = RunFolder(tmp_path / "killed"), random.Random(0)

    def last_write():
        return killed.config_path.stat().st_mtime_ns if killed.config_path.exists() else 0

    reached = []
    for kill in range(20):
        before, done = last_write(), killed.progress().get("round", 0)
        process = multiprocessing.get_context("fork").Process(
            target=run_in_process, args=(resuming,)
        )
        process.start()
        while process.is_alive() and last_write() == before:
            time.sleep(0.001)
        # A new process's first round is slow, so every other one is let past it.
        while kill % 2 and process.is_alive() and killed.progress().get("round", 0) == done:
            time.sleep(0.001)
        time.sleep(moments.uniform(0, 4 * round_seconds))
        process.kill()
        process.join()
        assert process.exitcode == -signal.SIGKILL  # it neither crashed nor finished
        reached.append(killed.progress().get("round", 0))
    assert reached == sorted(reached) and len(set(reached)) >= 3
    run_in_process(resuming, report=False)
    assert killed.metrics_path.read_text() == whole.metrics_path.read_text()
    assert killed.weights_path.read_bytes() == whole.weights_path.read_bytes()


@pytest.mark.parametrize("failing_write", range(1, 19))
def test_a_full_disk_loses_no_finished_round(run, monkeypatch, failing_write):
    writes, sync = iter(range(1, 1000)), os.fsync

    def full_disk(descriptor):
        if next(writes) == failing_write:
            os.ftruncate(descriptor, max(0, os.fstat(descriptor).st_size - 9))
            raise OSError(errno.ENOSPC, "No space left on device")
        sync(descriptor)

    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(UserError, match="No space left"):
        run()
    assert run(resume=True).metrics() == run(name="whole").metrics()


@pytest.mark.parametrize("task", tiny.TASKS)
def test_a_run_starts_from_an_adapter(run, settings, tmp_path, task):
    family = "gpt2" if task in tiny.WRITING else "roberta"
    first = run(task, family=family, rank=3, lora_alpha=5)
    keys = {key: value for key, value in settings(task, family).given.items() if key != "rank"}
    keys |= {
        "init-adapter": str(first.adapter_path),
        "output-dir": str(tmp_path / "second"),
        "seed": 7,
    }
    second = RunFolder(run_in_process(run_config.parse(keys), report=False))
    # Preferences are measured from the start, whatever that is.
    expected = math.log(2) if task == "preference" else first.metrics()[-1]["loss"]
    assert second.metrics()[0]["loss"] == pytest.approx(expected, rel=1e-6)
    assert second.config().lora.rank == 3


def test_instruction_runs_keep_generations(run):
    samples = json.loads((run("instruction").path / "generations.json").read_text())
    assert len(samples) == 3 and samples[0]["reference"] == "one animal"
    assert samples[0].keys() == {"prompt", "reference", "before", "after"}


def test_trackers_get_the_metrics(run):
    folder = run(trackers="tensorboard,wandb")
    events = EventAccumulator(str(folder.path / "tensorboard")).Reload()
    losses = [row["loss"] for row in folder.metrics()]
    assert [event.value for event in events.Scalars("loss")] == pytest.approx(losses)
    (record,) = Path(folder.path).glob("wandb/offline-run-*/*.wandb")
    assert repr(losses[-1]).encode() in record.read_bytes()
