import pytest

from subspace_fl.training import scoring


@pytest.mark.parametrize("secure_sum", [False, True])
def test_nodes_too_small_to_hold_out_a_row_still_get_their_adapter(
    run, monkeypatch, caplog, secure_sum
):
    nothing = dict.fromkeys(("rows", "count", "loss-sum", "correct"), 0)
    monkeypatch.setattr(scoring, "evaluate", lambda *_, last: nothing)
    folder = run(evaluation="federated", secure_sum=secure_sum, num_server_rounds=2)
    assert [(row["round"], "loss" in row) for row in folder.metrics()] == [
        (number, False) for number in range(3)
    ]
    assert folder.weights_path.exists() and "No client holds out a row" in caplog.text
