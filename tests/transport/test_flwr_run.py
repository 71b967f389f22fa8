"""Real `flwr run .`, on a real SuperLink and Ray."""

import json
import shlex
import shutil
import signal
import subprocess
import sys
import zipfile

import psutil
import pytest
import tomli_w
from parts import ROOT

from subspace_fl import cli
from subspace_fl.runs.folder import RunFolder
from subspace_fl.transport import launcher


def checkout(folder):
    shutil.copytree(
        ROOT / "subspace_fl", folder / "subspace_fl", ignore=shutil.ignore_patterns("__pycache__")
    )
    for name in ("pyproject.toml", "uv.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, folder)
    return folder


def flwr_run(app, env, keys, *arguments):
    (app / "keys.toml").write_text(tomli_w.dumps(keys))
    return launcher.flwr_run(app, ["-c", "keys.toml", *arguments], env)


@pytest.fixture(scope="module")
def superlink(tmp_path_factory):
    """A SuperLink that was started in a checkout, with Flower's `uv sync` left on."""
    app = checkout(tmp_path_factory.mktemp("first"))
    plain = {"FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION": "0", "UV_OFFLINE": "1"}
    with launcher.simulation_superlink(app, **plain) as env:
        yield app, env


def test_flwr_run_equals_one_process_also_when_resumed_on_more_nodes(
    superlink, settings, run, capfd
):
    app, env = superlink
    config = settings(
        "multiple-choice", "roberta", num_clients=5, fraction_train=0.6, lora_dropout=0.1
    )
    shutil.copy(config.datasets.data, app / "rows.jsonl")
    assert flwr_run(app, env, config.given | {"data": "rows.jsonl", "output-dir": "runs/a"})
    more = {"resume": True, "output-dir": "runs/a", "num-server-rounds": 3}
    assert flwr_run(
        app, env, more, "--federation-config", "num-supernodes=3 client-resources-num-cpus=1"
    )
    log = capfd.readouterr().out
    assert str(app / "runs/a/adapter") in log and "No additional application dependencies" in log

    expected = run(**config.replace(num_server_rounds=3).given).metrics()
    for found, row in zip(RunFolder(app / "runs/a").metrics(), expected, strict=True):
        assert (found.pop("clients"), found.pop("dropped")) == (
            row.pop("clients"),
            row.pop("dropped"),
        )
        assert found.keys() == row.keys()
        for client, scores in row.pop("by_client", {}).items():
            assert found["by_client"][client] == pytest.approx(scores, rel=1e-3)
        for key, value in row.items():
            assert found[key] == (value and pytest.approx(value, rel=1e-3)), key


def test_another_folders_superlink_is_not_used_unnoticed(superlink, settings, tmp_path, capfd):
    first, env = superlink
    other = checkout(tmp_path)
    with (other / "subspace_fl/client/work.py").open("a") as source:
        source.write(
            "loop.train = lambda *a, train=loop.train: (train(*a)[0], {'train_loss': 77})\n"
        )
    keys = settings(num_server_rounds=1).given
    assert not flwr_run(other, env, keys)
    log = "".join(capfd.readouterr())
    assert f"was started in {first}" in log and "Traceback" not in log

    assert flwr_run(other, env, keys | {"output-dir": str(other / "out")})
    assert RunFolder(other / "out").metrics()[1]["train_loss"] == pytest.approx(77)


def test_the_bundle_holds_only_code(tmp_path):
    app = checkout(tmp_path / "app")
    for name in (
        "mine.jsonl",
        "data/mine.json",
        "out/metrics.jsonl",
        "subspace_fl/data/mine.jsonl",
        "subspace_fl/data/mine.md",
        "mine.py",
    ):
        (app / name).parent.mkdir(exist_ok=True)
        (app / name).write_text("{}")
    subprocess.run(
        ["flwr", "build"], cwd=app, env=launcher.private_environment(tmp_path), check=True
    )
    (bundle,) = app.glob("*.fab")
    code = {path.relative_to(app).as_posix() for path in app.glob("subspace_fl/**/*.py")}
    rest = set(zipfile.ZipFile(bundle).namelist()) - code - {"LICENSE"}
    assert rest == {
        "pyproject.toml",
        ".info/CONTENT",
        "subspace_fl/data/demo.toml",
        "subspace_fl/report/page.html.md",
        "subspace_fl/runs/model_card.md",
    }


def test_the_demo_learns_beats_its_head_alone_and_leaves_no_process(tmp_path, demo_model):
    app = checkout(tmp_path / "app")
    subprocess.run([sys.executable, "-m", "subspace_fl.transport.launcher"], cwd=app, check=True)
    (folder,) = (app / "runs").iterdir()
    head_only, *_, last = RunFolder(folder).metrics()
    assert last["accuracy"] > 0.85 and last["accuracy"] > head_only["accuracy"] + 0.04 > 0.8
    folders = [process.info["cwd"] or "" for process in psutil.process_iter(["cwd"])]
    assert not [cwd for cwd in folders if cwd.startswith(str(app))]


def test_ctrl_c_prints_a_command_that_resumes(settings, tmp_path):
    tiny_run = settings(num_server_rounds=500, output_dir="my run")
    (tmp_path / "run.toml").write_text(tiny_run.to_toml())
    command = [sys.executable, "-m", "subspace_fl"]
    with subprocess.Popen(
        [*command, "run", "run.toml"],
        cwd=tmp_path,
        stdout=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.default_int_handler),
    ) as process:
        next(line for line in process.stdout if line.startswith("round   2/"))
        process.send_signal(signal.SIGINT)
        hint = shlex.split(process.stdout.read().rpartition("subspace-fl ")[2])
    assert process.returncode == 130
    folder = RunFolder(tmp_path / "my run")
    rounds = folder.progress()["round"] + 1
    cli.app([*hint, "--set", f"num-server-rounds={rounds}"], standalone_mode=False)
    assert [row["round"] for row in folder.metrics()] == list(range(rounds + 1))


def test_options_pass_and_no_more_workers_load_a_model_than_there_are_nodes(
    superlink, settings, tmp_path
):
    app = checkout(tmp_path / "app")
    (workers := tmp_path / "workers").mkdir()
    with (app / "subspace_fl/client/work.py").open("a") as source:
        source.write(f"import os\nopen(f'{workers}/{{os.getpid()}}', 'w').close()\n")
    keys = settings(num_clients=8, partitioner="iid", output_dir=str(tmp_path / "out")).given
    four_workers = "num-supernodes=2 client-resources-num-cpus=1 init-args-num-cpus=4"
    overrides = " ".join(f"{key}={json.dumps(value)}" for key, value in keys.items())
    arguments = ["-c", f'{overrides} strategy="fedadam" strategy-options="eta=0.5,tau=0.1"']
    assert launcher.flwr_run(app, [*arguments, "--federation-config", four_workers], superlink[1])
    assert len(list(workers.iterdir())) == 2
    assert {"eta=0.5", "tau=0.1"} < set(
        RunFolder(tmp_path / "out").config().method.strategy_options
    )
