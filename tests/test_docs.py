"""The docs' examples run, and their tables agree with the code."""

import re
import tomllib
from pathlib import Path

import pytest
from flwr.app import Context, RecordDict

from subspace_fl.config import DEFAULTS
from subspace_fl.flower import grids
from subspace_fl.strategies import strategy_names

ROOT = Path(__file__).parent.parent


def page(name):
    return (ROOT / "docs" / name).read_text()


def python_in(name):
    return "\n".join(re.findall(r"```python\n(.*?)```", page(name), re.DOTALL))


def test_the_reference_lists_every_key_with_its_default():
    rows = re.findall(r"^\| `([\w-]+)` \| `(.*?)` \|", page("configuration.md"), re.MULTILINE)
    assert tomllib.loads("\n".join(f"{key} = {value}" for key, value in rows)) == DEFAULTS


def test_every_method_and_metric_is_described(run):
    assert all(f"`{name}`" in page("methods.md") for name in strategy_names())
    keys = run(evaluation="federated").metrics()[-1].keys() - {"round"}
    assert not [key for key in keys if f"`{key}`" not in page("runs.md")]


def test_the_penalty_and_a_strategy_work_in_someone_elses_app(model_folder, monkeypatch, capsys):
    code = python_in("python.md").replace(DEFAULTS["model"], model_folder("bert"))
    exec(code, names := {})
    monkeypatch.setattr(grids, "app", names["client"])
    names["server"](grids.InProcessGrid(), Context(1, 1, {}, RecordDict(), {}))
    assert 0.9 < float(capsys.readouterr().out.split()[-1]) <= 1


def test_a_method_from_outside_the_package(run, tmp_path, monkeypatch):
    (tmp_path / "long_step.py").write_text(python_in("methods.md"))
    monkeypatch.syspath_prepend(tmp_path)
    first = run(strategy="long_step:LongStep", num_clients=1).metrics()[1]
    assert first["aggregation_error"] == pytest.approx(0.5, rel=1e-3)  # it oversteps by half
    assert first["penalty_gradient_share"] > 0


@pytest.mark.parametrize(
    "file", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda f: f.name
)
def test_links_lead_somewhere(file):
    targets = re.findall(r"\]\((?!http)([^)#]+)", file.read_text())
    assert not [target for target in targets if not (file.parent / target).exists()]
