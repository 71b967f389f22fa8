"""A researcher's method has keys and a state of its own."""

import dense
import numpy as np
import pytest

from subspace_fl.common.errors import UserError
from subspace_fl.compare.plan import load_plan
from subspace_fl.compare.runner import Job
from subspace_fl.model import adapter
from subspace_fl.strategies import FedAdam


def test_fedadam_is_the_papers_algorithm_over_rounds_however_layers_are_stacked(monkeypatch):
    method, memory = FedAdam(eta=0.1, beta1=0.5, beta2=0.8, tau=0.01), {}
    current = dense.random_adapter(0)
    layers = [name for name in current if name != dense.HEAD]
    x = {name: current[name].double().numpy() for name in layers}
    m, v = dict.fromkeys(layers, 0.0), dict.fromkeys(layers, 0.01**2)
    for number, stack_elements in enumerate((10**6, 1, 10**6), 1):
        monkeypatch.setattr(adapter, "STACK_ELEMENTS", stack_elements)
        clients = [dense.nudged(current, 0.3, 2 * number + k) for k in range(2)]
        current, memory = method.aggregate(clients, [0.25, 0.75], current, number, memory)
        for name in layers:
            delta = (0.25 * clients[0][name] + 0.75 * clients[1][name]).numpy() - x[name]
            m[name] = 0.5 * m[name] + 0.5 * delta
            v[name] = 0.8 * v[name] + 0.2 * delta**2
            x[name] = x[name] + 0.1 * m[name] / (np.sqrt(v[name]) + 0.01)
            np.testing.assert_allclose(current[name], x[name], atol=1e-5)


def test_options_reach_the_method_and_are_stored_whole(run):
    usual = run(name="usual", strategy="fedadam")
    other = run(strategy="fedadam", strategy_options="eta = 0.5")
    assert other.metrics()[1]["loss"] != usual.metrics()[1]["loss"]
    stored = other.config()
    assert stored.method.strategy_options == ("eta=0.5", "beta1=0.9", "beta2=0.99", "tau=0.001")
    assert stored.rules.server_momentum == 0
    with pytest.raises(UserError, match="strategy-options was"):
        run(strategy="fedadam", resume=True)


@pytest.mark.parametrize(
    ("strategy", "options", "message"),
    [
        ("fedadam", "etta=1", "fedadam has no option 'etta'. Did you mean 'eta'"),
        ("fedadam", "beta1=1", "beta1 cannot be '1': input should be less than 1"),
        ("fedadam", "eta=fast", "eta cannot be 'fast'"),
        ("fedavg", "eta=1", "It has none"),
    ],
)
def test_a_wrong_option_is_named(run, strategy, options, message):
    with pytest.raises(UserError, match=message):
        run(strategy=strategy, strategy_options=options)


def test_a_state_that_is_not_by_layer_is_refused(run, monkeypatch):
    monkeypatch.setattr(FedAdam, "update", lambda _, c, w, last, r, s: (last, {"n": last.b.sum()}))
    with pytest.raises(UserError, match="state 'n' needs one entry for each layer"):
        run(strategy="fedadam")


def test_a_key_that_the_method_does_not_use_is_named_and_left_off_the_card(run, caplog):
    card = (run(strategy="fedprox", mu=2, rotation=0.1).adapter_path / "README.md").read_text()
    assert "fedprox does not use 'rotation'\n" in caplog.text
    assert '"mu": 2.0' in card and "rotation" not in card and "basis-alpha" not in card


def test_a_runs_own_config_has_no_key_to_warn_of(run, command):
    folder = run().path
    log = command("run", folder / "config.toml", "-sresume=true", f"-soutput-dir={folder}")
    assert "does not use" not in log and "done already" in log


def test_an_option_is_swept_and_varied_for_the_methods_that_have_it():
    flags = {"sweep": ["eta=0.1,1e-2", "rank=2"], "vary": ["beta1=0"]}
    plan = load_plan(None, "fedadam,fedavg", assignments=["strategy-options=tau=1"], **flags)
    jobs = [Job(row, values, 1) for row in plan.contenders for values in row.candidates]
    assert [job.config().method.strategy_options for job in jobs] == [
        ("beta1=0", "eta=0.1", "tau=1"),
        ("beta1=0", "eta=0.01", "tau=1"),
        (),
    ]
    with pytest.raises(UserError, match="Unknown config key 'eta'"):
        load_plan(None, "fedavg", sweep=["eta=1,2"])
