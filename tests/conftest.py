"""Tiny models and data, made on the spot. Only the demo's test uses the Hub."""

import os
import tempfile

os.environ["SUBSPACE_FL_CACHE"] = (_cache := tempfile.TemporaryDirectory()).name
os.environ |= {"FLWR_TELEMETRY_ENABLED": "0", "FLWR_DISABLE_UPDATE_CHECK": "1"}
os.environ |= {"HF_HUB_DISABLE_TELEMETRY": "1", "WANDB_MODE": "offline", "OMP_NUM_THREADS": "1"}
os.environ["WANDB_ERROR_REPORTING"] = "false"
WITH_HUB = dict(os.environ)
os.environ["HF_HUB_OFFLINE"] = "1"

import functools
import logging
import subprocess
import sys

import pytest
import tiny

from subspace_fl.cli import app
from subspace_fl.common.console import log
from subspace_fl.config.keys import Basics
from subspace_fl.config.run_config import parse
from subspace_fl.runs.folder import RunFolder
from subspace_fl.server_app import run_in_process


@pytest.fixture(scope="session")
def model_folder(tmp_path_factory):
    return functools.cache(lambda family: tiny.save_model(family, tmp_path_factory.mktemp(family)))


@pytest.fixture(scope="session")
def settings(model_folder, tmp_path_factory):
    """The config of a small run of a task, with changes."""
    folder = tmp_path_factory.mktemp("data")
    for task in tiny.TASKS:
        tiny.write_jsonl(folder / f"{task}.jsonl", tiny.rows(task, 60, seed=0))
        tiny.write_jsonl(folder / f"{task}-eval.jsonl", tiny.rows(task, 16, seed=1))

    def make(task="classification", family=None, **changes):
        base = {
            "model": model_folder(family or ("llama" if task in tiny.WRITING else "bert")),
            "data": str(folder / f"{task}.jsonl"),
            "eval-data": str(folder / f"{task}-eval.jsonl"),
            "num-clients": 3,
            "num-server-rounds": 2,
            "rank": 2,
            "precision": "float32",  # a GPU's default would blur the comparisons
        }
        return parse(base).replace(**changes)

    return make


@pytest.fixture
def run(settings, tmp_path):
    """Carry out a small run in this process, and return its folder."""

    def carry_out(task="classification", name="run", **changes):
        config = settings(task, output_dir=str(tmp_path / name), **changes)
        return RunFolder.open(run_in_process(config, report=False))

    return carry_out


@pytest.fixture
def command(capsys):
    """Call `subspace-fl` in this process, and return what it printed."""

    def call(*arguments):
        capsys.readouterr()
        app(list(map(str, arguments)), standalone_mode=False)
        return capsys.readouterr().out

    return call


@pytest.fixture
def written(tmp_path):
    """Write a file's text or bytes, or a list of rows as JSON Lines."""

    def write(content, name=None):
        path = tmp_path / (name or ("rows.jsonl" if isinstance(content, list) else "rows.csv"))
        path.parent.mkdir(exist_ok=True)
        if isinstance(content, list):
            return tiny.write_jsonl(path, content)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return str(path)

    return write


@pytest.fixture(scope="session")
def demo_model():
    """Download the demo's model into the cache, where offline processes find it."""
    script = "from transformers import AutoModel, AutoTokenizer\n"
    script += f"for auto in AutoModel, AutoTokenizer: auto.from_pretrained({Basics.model!r})"
    subprocess.run([sys.executable, "-c", script], env=WITH_HUB, check=True)


@pytest.fixture(autouse=True)
def log_reaches_caplog():
    log.handlers, log.propagate = [], True
    log.setLevel(logging.INFO)


def pytest_collection_modifyitems(items):
    """The `flwr run` tests take minutes. In their own place they would run last, and alone."""
    items.sort(key=lambda item: item.path.as_posix().replace("transport/test_flwr_run", "server/"))
