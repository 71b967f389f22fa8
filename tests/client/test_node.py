"""What the server can and cannot make a deployed node do."""

import federation
import pytest

from subspace_fl import client_app
from subspace_fl.client import node
from subspace_fl.common import paths
from subspace_fl.common.errors import UserError
from subspace_fl.config.formats import FORMAT
from subspace_fl.config.keys import Datasets
from subspace_fl.deploy.kit import write_kit
from subspace_fl.transport import wire
from subspace_fl.transport.messages import Briefing


def greet(run, **operator):
    briefing = Briefing("x", run.as_dict(), FORMAT, b"", paths.code_digest())
    return client_app.app(wire.Packer(briefing).greeting(5, True), federation.context(**operator))


@pytest.mark.parametrize("operator", [{}, {"name": "a"}, {"partition-id": 0, "num-partitions": 3}])
def test_a_node_without_data_never_acts_as_a_simulated_one(settings, operator):
    assert "--node-config" in greet(settings(), **operator).error.reason


def test_the_run_config_chooses_no_file_and_no_device(settings):
    run = settings(model="owner/model", init_adapter="/theirs", eval_split="test", device="cuda:3")
    own = node.node_config(run, {"name": "a", "data": "/mine.csv"})
    assert own.datasets == Datasets(data="/mine.csv")
    assert (own.lora.init_adapter, own.machine.device) == ("", "auto")


@pytest.mark.parametrize("model", ["/etc", "../x", "~/x", "tests"])
def test_the_run_config_cannot_name_a_folder_as_the_model(settings, model):
    with pytest.raises(UserError, match="must name a model"):
        node.node_config(settings(model=model), {"name": "a", "data": "/mine.csv"})


def test_a_bad_row_is_told_to_the_operator_alone(settings, tmp_path, caplog):
    (data := tmp_path / "rows.csv").write_text("text,label\na,secret\n")
    run = settings(labels="x,y")
    reason = greet(run, name="a", data=str(data), model=run.basics.model).error.reason
    assert reason == "a: its data cannot be used; the node's own log has the details"
    assert "row 2: the label 'secret'" in caplog.text


def test_a_node_remembers_its_data_for_the_whole_run():
    for digest in ("mine", "a namesake's on this machine"):
        node.check_same_data("run", "a", [digest], starting=True)
    node.check_same_data("run", "a", ["mine"], starting=False)
    node.check_same_data("run", "late", ["new"], starting=False)
    with pytest.raises(UserError, match="has changed"):
        node.check_same_data("run", "a", ["edited"], starting=False)


@pytest.mark.parametrize(
    ("host", "names"), [("h; true", ["a"]), ("h", ["$(a)"]), ("h", ["../a"]), ("h", ["a", "A"])]
)
def test_a_kit_refuses_names_that_are_not_plain(tmp_path, host, names):
    with pytest.raises(UserError):
        write_kit(tmp_path / "kit", host, names, 8443, 8000)
    assert not (tmp_path / "kit").exists()
