"""The noise, the sampling and the accountant."""

import math
import secrets
import subprocess
import sys

import numpy as np
import pytest
import torch
from scipy import optimize, stats

from subspace_fl.privacy import noise, sums
from subspace_fl.privacy.accounting import Plan, Spent


@pytest.mark.parametrize("fewest", [0, 2, 3, 9])
def test_the_loyal_nodes_noise_has_the_whole_variance_after_quantising(fewest):
    layout, source = sums.Layout(["weight"], {"t": torch.Size([200_000])}), np.random.default_rng(0)
    signal, loyal = torch.linspace(-50, 50, 200_000), max(1, fewest - 1)
    parts = (noise.add(signal, 2.5 * noise.share(fewest), source.bytes) for _ in range(loyal))
    _, mean = layout.decode(sum(layout.encode({"weight": 1}, {"t": part}) for part in parts))
    left = (loyal * (mean["t"] - signal)).numpy()
    assert left.std() == pytest.approx(2.5, rel=0.005)
    assert stats.kstest(left / 2.5, "norm").pvalue > 0.01


def test_the_noise_hides_the_low_bits_of_a_sum():
    noisy = [noise.add(torch.tensor([x]), 1, np.random.default_rng(0).bytes) for x in (0, 1e-10)]
    assert noisy[0] == noisy[1] and noisy[0] % sums.STEP == 0


@pytest.mark.parametrize("byte", [b"\x00", b"\xff"])
def test_no_bytes_give_infinite_noise(byte):
    assert 8 < noise.add(torch.zeros(1), 1, lambda count: byte * count).abs() < 9


def test_each_unit_is_sampled_by_a_draw_of_its_own():
    source = np.random.default_rng(0).bytes
    draws = [noise.sample(200, 0.3, source) for _ in range(3000)]
    assert np.var([len(drawn) for drawn in draws]) == pytest.approx(200 * 0.3 * 0.7, rel=0.1)
    assert np.bincount(np.concatenate(draws)) / 3000 == pytest.approx(0.3, abs=0.035)
    assert len(noise.sample(50, 1.0, secrets.token_bytes)) == 50


def plan(noise, sample_rate, steps, delta):
    fixed = {"steps": 1, "scorings": 1, "score_noise": 1e5}
    return Plan(delta=delta, trainings=steps, sample_rate=sample_rate, noise=noise, **fixed)


# From dp-accounting 0.7.0's PLDAccountant, which cannot be installed beside Flower.
@pytest.mark.parametrize(
    ("setting", "second_opinion"),
    [
        ((2.45, 0.33, 30, 1e-6), 3.9802),
        ((1.5, 0.2, 20, 1e-6), 3.9288),
        ((8.0, 0.33, 30, 1e-6), 0.9854),
        ((1.1, 0.02, 300, 1e-5), 1.8002),
        ((0.8, 0.05, 10, 1e-8), 4.9349),
        ((3.0, 1.0, 6, 1e-6), 3.8855),
    ],
)
def test_epsilon_is_just_above_a_second_accountants(setting, second_opinion):
    assert second_opinion <= plan(*setting).epsilon < second_opinion + 0.015


@pytest.mark.parametrize("epsilon", [0.1, 4, 50])
def test_a_plan_spends_its_epsilon_and_no_more(epsilon):
    made = Plan.within(epsilon, 1e-6, Spent(trainings=3, scorings=6), steps=2, sample_rate=1.0)
    mu = math.sqrt(6) / made.noise  # without sampling there is a formula: Balle and Wang, 2018

    def delta(e):
        return stats.norm.cdf(mu / 2 - e / mu) - math.exp(e) * stats.norm.cdf(-mu / 2 - e / mu)

    exact = optimize.brentq(lambda e: delta(e) - 1e-6, 0, 60)
    assert epsilon - 0.03 < exact <= made.epsilon <= epsilon and made.score_noise == made.noise
    assert 0 == made.cost(Spent()) < made.cost(Spent(1, 1)) == made.cost(Spent(1, 2)) < epsilon


def test_the_accountant_leaves_the_log_as_it_was():
    script = "import logging; from subspace_fl.privacy.accounting import Plan, Spent\n"
    script += "Plan.within(4, 1e-6, Spent(1, 1), 1, 1.0); print(logging.root.handlers)"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("[]\n", "")
