"""The docs' examples run, and their tables agree with the code."""

import re
import tomllib

import federation
import pytest
import tiny
from parts import ROOT

from subspace_fl.config import reference
from subspace_fl.config.run_config import DEFAULTS
from subspace_fl.strategies import strategy_names


def page(name):
    return (ROOT / "docs" / name).read_text()


def python_in(name):
    return "\n".join(re.findall(r"```python\n(.*?)```", page(name), re.DOTALL))


def test_the_reference_and_flowers_defaults_are_as_the_keys_say():
    for path, text in reference.updated(ROOT).items():
        assert path.read_text() == text, "run `make reference`"
    rows = re.findall(r"^\| `([\w-]+)` \| `(.*?)` \|", page("configuration.md"), re.MULTILINE)
    assert tomllib.loads("\n".join(f"{key} = {value}" for key, value in rows)) == DEFAULTS


def test_every_method_and_metric_is_described(run):
    assert all(f"`{name}`" in page("methods.md") for name in strategy_names())
    runs = [run(name=str(on), evaluation="federated", secure_sum=on) for on in (False, True)]
    runs.append(run(evaluation="federated", epsilon=50, sample_rate=1))
    runs += [run(task, task, num_server_rounds=1) for task in tiny.TASKS]
    assert all(f"`{task}`" in page("guide.md") for task in tiny.TASKS)
    keys = {key for folder in runs for key in folder.metrics()[-1]} - {"round"}
    assert not [key for key in keys if f"`{key}`" not in page("runs.md")]


def test_the_penalty_and_a_strategy_work_in_someone_elses_app(model_folder, capsys):
    code = python_in("python.md").replace(DEFAULTS["model"], model_folder("bert"))
    exec(code, names := {})
    grid = federation.Grid({2: lambda message: names["client"](message, federation.context())})
    names["server"](grid, federation.context())
    assert 0.9 < float(capsys.readouterr().out.split()[-1]) <= 1


def test_a_method_from_outside_the_package(run, tmp_path, monkeypatch):
    (tmp_path / "long_step.py").write_text(python_in("methods.md"))
    monkeypatch.syspath_prepend(tmp_path)
    first = run(strategy="long_step:LongStep", num_clients=1).metrics()[1]
    assert first["aggregation_error"] == pytest.approx(0.5, rel=1e-3)  # it oversteps by half
    assert first["penalty_gradient_share"] > 0
    keys = {"strategy": "long_step:Smoothed", "strategy_options": "gamma=0.5"}
    whole = run(name="whole", num_server_rounds=3, **keys)
    run(name="parts", **keys)
    assert run(name="parts", num_server_rounds=3, resume=True, **keys).metrics() == whole.metrics()


@pytest.mark.parametrize(
    "file", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda f: f.name
)
def test_links_lead_somewhere(file):
    targets = re.findall(r"\]\((?!http)([^)#]+)", file.read_text())
    assert not [target for target in targets if not (file.parent / target).exists()]
