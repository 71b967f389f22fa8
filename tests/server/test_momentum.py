"""Server momentum and the average over rounds, for every method."""

import dense
import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from subspace_fl.config.run_config import parse
from subspace_fl.runs.checkpoint import State
from subspace_fl.server import momentum
from subspace_fl.strategies import FedAvg, SubspaceReg, strategy_class, strategy_names


def test_three_rounds_worked_out_by_hand():
    def filled(value):
        return {name: torch.full_like(t, value) for name, t in dense.random_adapter(0).items()}

    config = parse({"server-momentum": 0.5, "averaging": 0.4}).rules
    state = State(0, filled(0), {})
    # The average keeps 0, then 1/3, then 0.4 of itself.
    for combined, start, result in ((2, 3, 2), (8, 11, 6), (1, -2.5, 3)):
        adapter, carried = momentum.advance(state, filled(combined), FedAvg(), config)
        state = State(state.round + 1, adapter, {}, carried=carried)
        torch.testing.assert_close(state.start, filled(start))
        torch.testing.assert_close(state.adapter, filled(result))


@pytest.mark.parametrize("name", strategy_names())
@pytest.mark.parametrize("share", [-0.7, 0.3])
def test_a_mix_of_rounds_against_the_dense_formula(name, share):
    strategy, start, second = strategy_class(name)(), *map(dense.random_adapter, (0, 1))
    first, _ = strategy.aggregate([start], [1.0], start, 1, {})  # in the method's own form
    mixed = strategy.mix(first, second, share)
    torch.testing.assert_close(mixed[dense.HEAD], first[dense.HEAD].lerp(second[dense.HEAD], share))
    for (b, a), (b_1, a_1), (b_2, a_2) in zip(
        *map(dense.factors, (mixed, first, second)), strict=True
    ):
        if isinstance(strategy, FedAvg):
            expected = (b_1 + share * (b_2 - b_1)) @ (a_1 + share * (a_2 - a_1))
        else:
            u, s, vt = dense.truncated_svd((1 - share) * b_1 @ a_1 + share * b_2 @ a_2, 3)
            expected = u * s @ vt
        np.testing.assert_allclose(b @ a, expected, atol=1e-4)
        if gram := {"subspace-reg": [b.T @ b], "fedsvd": [a @ a.T]}.get(name):
            np.testing.assert_allclose(gram[0], np.eye(3), atol=1e-5)


def test_a_factor_that_no_client_trains_stays_as_it_was(run):
    keys = {"strategy": "ffa-lora", "pooling": "model"}
    before, after = (
        load_file(run(name=f"run{n}", num_server_rounds=n, **keys).weights_path) for n in (0, 3)
    )
    factors = [name for name in before if "lora_" in name]
    assert all(before[name].equal(after[name]) == ("lora_A" in name) for name in factors)


def test_averaging_changes_the_result_but_not_the_training(run):
    last, averaged = (
        run(name=f"run{k}", averaging=k, num_server_rounds=3).metrics() for k in (0, 0.7)
    )
    assert [row["train_loss"] for row in last] == [row["train_loss"] for row in averaged]
    assert last[1]["loss"] == averaged[1]["loss"] and last[3]["loss"] != averaged[3]["loss"]


def test_combine_sees_each_round_of_each_layer_once(run, monkeypatch):
    seen, combine = [], SubspaceReg.combine

    def watched(self, clients, weights, previous, server_round):
        seen.extend([(server_round, len(clients))] * len(previous.b))
        return combine(self, clients, weights, previous, server_round)

    monkeypatch.setattr(SubspaceReg, "combine", watched)
    layers = len(run(num_server_rounds=3).progress()["geometry"]["layer_overlaps"])
    assert seen == [(number, 3) for number in (1, 2, 3) for _ in range(layers)]
