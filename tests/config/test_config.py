import re
import tomllib

import pytest
from parts import ROOT

from subspace_fl.common.errors import UserError
from subspace_fl.config import run_config
from subspace_fl.runs.folder import load_config
from subspace_fl.tasks.multiple_choice import MultipleChoice

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())


@pytest.mark.parametrize(
    ("assignment", "message"),
    [
        ("learning_rate=1", "Unknown config key 'learning_rate'. Did you mean 'learning-rate'?"),
        ("strategy=fedavgg", "Did you mean 'fedavg'?"),
        ("task=clasification", "Did you mean 'classification'?"),
        ("mu=-1", "mu cannot be '-1'"),
        ("learning-rate=fast", "learning-rate cannot be 'fast': input should be a valid number"),
        ("mu=nan", "finite"),
        ("rank=2.5", "rank cannot be '2.5'"),
        ("fraction-train=0", "greater than 0"),
        ("resume=true", "needs the output-dir"),
        ("client-ranks=4,16", "may not exceed rank"),
        ("labels=a,A", "stands twice"),
        ("trackers=wand", "Did you mean 'wandb'?"),
        ("gamma=1", "Unknown config key 'gamma'. A method's own options go in strategy-options."),
        ("strategy-options=gamma", "write them as in 'gamma=0.9"),
        ("encoding=latin-99", "no such encoding"),
        ("mu", "Expected KEY=VALUE"),
    ],
)
def test_a_bad_key_or_value_is_named(assignment, message):
    with pytest.raises(UserError, match=re.escape(message)):
        load_config(None, [assignment])


def test_values_need_no_quotes_but_may_have_them():
    found = load_config(
        None, ["mu = 3", "lambda=1e-3", 'strategy="fedsvd"', "label-column=007", "quantize=true"]
    )
    assert (found.method.mu, found.method.lambda_, found.method.strategy) == (3.0, 1e-3, "fedsvd")
    assert found.reading.label_column == "007" and found.machine.quantize is True


def test_a_switch_is_not_a_number():
    with pytest.raises(UserError, match="rank cannot be True"):
        run_config.parse({"rank": True})


def test_flowers_defaults_are_the_configs():
    assert PROJECT["tool"]["flwr"]["app"]["config"] == run_config.DEFAULTS


def test_flower_has_nothing_to_install():
    project = PROJECT["project"]
    wanted = [
        *project["dependencies"],
        *(d for extra in project["optional-dependencies"].values() for d in extra),
    ]
    assert {re.match(r"[\w-]+", name)[0] for name in wanted} == set(
        PROJECT["tool"]["uv"]["exclude-dependencies"]
    )


@pytest.mark.parametrize(
    "file", sorted((ROOT / "configs").glob("*.toml")), ids=lambda file: file.name
)
def test_shipped_configs_are_valid_and_open_with_their_command(file):
    assert file.read_text().startswith(f"# flwr run . --stream -c configs/{file.name}")
    assert load_config(file).datasets.data == "Rowan/hellaswag"


@pytest.mark.parametrize("model", ["roberta-large", "smollm-360m"])
def test_the_papers_configs_give_the_papers_algorithm(model):
    found = load_config(ROOT / f"configs/hellaswag-{model}.toml")
    assert found.rules.server_momentum in (0, "auto") and MultipleChoice.server_momentum == 0
    assert (found.rules.averaging, found.rules.sampling) == (0, "random")
    assert found.lora.model_dropout and found.method.init == "peft"


def test_the_best_config_keeps_to_the_papers_budget():
    best, paper = (
        load_config(ROOT / f"configs/hellaswag-{name}.toml").as_dict()
        for name in ("best", "roberta-large")
    )
    budget = ["model", "num-clients", "dirichlet-beta", "fraction-train"]
    budget += ["max-local-examples", "local-epochs", "rank", "target-modules"]
    assert [best[key] for key in budget] == [paper[key] for key in budget]
    fit = 1 / best["fraction-train"]  # in rounds: it reads a round's examples from every client
    assert fit + best["num-server-rounds"] <= paper["num-server-rounds"]
