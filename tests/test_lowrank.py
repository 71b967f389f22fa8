import dense
import numpy as np
import pytest
import torch

from subspace_fl import lowrank
from subspace_fl.lowrank import Factors, difference, squared_norm, svd, weighted_sum
from subspace_fl.server import diagnostics


@pytest.mark.parametrize("seed", range(20))
def test_svd_of_a_sum_is_the_dense_svd(seed):
    """Many clients on narrow layers take the dense route, and few on wide ones the factored."""
    random = np.random.default_rng(seed)
    d_out, d_in, rank, count = (*random.integers(6, 60, 2), *random.integers(1, 6, 2))
    torch.manual_seed(seed)
    pairs = [Factors(torch.randn(2, d_out, rank), torch.randn(2, rank, d_in)) for _ in range(count)]
    weights = random.dirichlet(np.ones(count))
    found = svd(weighted_sum(pairs, weights), rank)
    for layer in range(2):
        total = sum(
            p * (b.double() @ a.double())[layer].numpy()
            for (b, a), p in zip(pairs, weights, strict=True)
        )
        u, s, vt = dense.truncated_svd(total, rank)
        signs = np.sign(u[np.abs(u).argmax(0), range(rank)])
        np.testing.assert_allclose(found.s[layer], s, rtol=1e-5)
        np.testing.assert_allclose(found.u[layer], u * signs, atol=2e-4)
        np.testing.assert_allclose(found.vt[layer], vt * signs[:, None], atol=2e-4)


@pytest.mark.parametrize("true_rank", [0, 1, 2])
@pytest.mark.parametrize("copies", [1, 2, 9])
def test_bases_stay_orthonormal_below_full_rank(true_rank, copies):
    torch.manual_seed(0)
    b, a = torch.randn(30, 4), torch.randn(4, 20)
    a[true_rank:] = 0
    found = svd(weighted_sum([Factors(b, a)] * copies, [1 / copies] * copies), 4)
    torch.testing.assert_close(found.u.T @ found.u, torch.eye(4))
    torch.testing.assert_close(found.vt @ found.vt.T, torch.eye(4))
    torch.testing.assert_close(found.u * found.s @ found.vt, b @ a, atol=2e-5, rtol=1e-5)


@pytest.mark.parametrize("distance", [1, 1e-3, 1e-5, 0])
def test_distance_is_accurate_near_the_reference(distance):
    torch.manual_seed(0)
    reference = Factors(torch.randn(200, 8), torch.randn(8, 300))
    b, a = (part + distance * torch.randn_like(part) for part in reference)
    expected = (
        (b.double() @ a.double() - reference.b.double() @ reference.a.double()).square().sum()
    )
    assert squared_norm(difference(Factors(b, a), reference)).item() == pytest.approx(
        expected.item(), rel=1e-5, abs=0
    )


def without(adapter, part, columns=slice(None)):
    changed = {name: tensor.clone() for name, tensor in adapter.items()}
    for name in changed:
        if part in name:
            changed[name][:, columns] = 0
    return changed


START = dense.random_adapter(0)
MOVED = [dense.nudged(START, 0.3, seed) for seed in (1, 2, 3)]
ROUNDS = {
    "far": (MOVED, START),
    "near the reference": ([dense.nudged(START, 1e-4, seed) for seed in (1, 2, 3)], START),
    "one client": (MOVED[:1], START),
    "one stays": ([START, *MOVED[:2]], START),
    "all stay": ([START, START], START),
    "first round": (MOVED, without(START, "lora_B")),
    "all zero": ([without(START, "lora_B")] * 2, without(START, "lora_B")),
    "one goes to zero": ([without(START, "lora_B"), MOVED[0]], START),
    "rank deficient": ([without(client, "lora_B", slice(1, None)) for client in MOVED], START),
}


@pytest.mark.parametrize("case", ROUNDS)
def test_diagnostics_equal_the_dense_formulas(case):
    clients, before = ROUNDS[case]
    p = np.array([1.0, 3.0, 2.0])[: len(clients)]
    p /= p.sum()
    after = clients[-1]
    found = diagnostics.measure(clients, p.tolist(), before, after, scale=2.0).metrics
    expected = dense.diagnostics(clients, p, before, after, 2.0)
    assert found.keys() == expected.keys()
    for key, value in expected.items():
        assert found[key] == (
            None if value is None else pytest.approx(value, rel=1e-6, abs=1e-13)
        ), key


def test_opposite_updates_cancel():
    before = without(START, "lora_B")
    opposite = {name: -tensor if "lora_B" in name else tensor for name, tensor in START.items()}
    geometry = diagnostics.measure([START, opposite], [0.5, 0.5], before, before)
    assert geometry.metrics["update_cancellation_ratio"] == 0
    assert geometry.metrics["update_client_global_cosine"] is None
    np.testing.assert_allclose(geometry.update_cosines, [[1, -1], [-1, 1]])


@pytest.mark.parametrize("elements", [1, 300, lowrank.GRAM_ELEMENTS])
def test_the_movements_gram_is_the_dense_one_however_it_is_divided(monkeypatch, elements):
    monkeypatch.setattr(lowrank, "GRAM_ELEMENTS", elements)
    torch.manual_seed(0)
    reference, *pairs = (Factors(torch.randn(3, 9, 2), torch.randn(3, 2, 5)) for _ in range(8))
    dense = [b.double() @ a.double() for b, a in (reference, *pairs)]
    movements = (torch.stack(dense[1:]) - dense[0]).flatten(1)
    torch.testing.assert_close(lowrank.movement_gram(pairs, reference), movements @ movements.T)
