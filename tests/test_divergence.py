"""The rule that tells a diverged run from a healthy one."""

import json
import math
import random
from dataclasses import asdict

import pytest

from llm_foundry.shared.training.divergence import DivergenceDetector


def watched(losses, divergence=None, first_step=1, **margin):
    divergence = divergence or DivergenceDetector()
    for step, loss in enumerate(losses, first_step):
        divergence.observe(step, loss, **margin)
    return divergence


def learning(steps, draw, noise=0.05):
    return [2.5 + 8 * math.exp(-step / 30) + draw.gauss(0, noise) for step in range(steps)]


HEALTHY = {
    "smooth": learning,
    "tiny batches": lambda steps, draw: learning(steps, draw, noise=1.0),
    "skewed": lambda steps, draw: [draw.expovariate(1 / 1.5) for _ in range(steps)],
    "two kinds of rows": lambda steps, draw: [draw.choice([1, 1, 1, 1, 4]) + draw.random() for _ in range(steps)],
    "preference pairs": lambda steps, draw: [math.log1p(math.exp(-draw.gauss(n / 50, n / 80))) for n in range(steps)],
    "warming up again": lambda steps, draw: [2 + min(n / 100, 0.6) + draw.gauss(0, 0.05) for n in range(steps)],
    "around zero": lambda steps, draw: [draw.gauss(0, 0.3) for _ in range(steps)],
}


@pytest.mark.parametrize("kind", HEALTHY)
def test_healthy_runs_of_any_length_pass(kind):
    for seed in range(100):
        draw = random.Random(seed)
        assert not watched(HEALTHY[kind](draw.choice([2, 5, 20, 100, 500]), draw)).diverged, seed


@pytest.mark.parametrize("rise", [lambda n: 30, lambda n: 4 + n % 2, lambda n: n / 40, lambda n: 1.05**n - 1])
def test_a_sudden_or_a_slow_rise_is_found_with_a_checkpoint_from_before_it(rise):
    for seed in range(20):
        draw = random.Random(seed)
        losses = learning(300, draw) + [2.5 + rise(n) + draw.gauss(0, 0.05) for n in range(100)]
        divergence = watched(losses)
        assert divergence.diverged
        good = divergence.find_last_good(range(10, 401, 10))
        assert good >= 290 and losses[good] < 3.1  # the loss of the step after it


def test_a_run_that_diverges_at_once_has_no_good_checkpoint():
    divergence = watched([6.0, 25.0, 60.0, 41.0])
    assert divergence.diverged and divergence.find_last_good([1, 2, 3, 4]) is None


def test_a_spike_that_recovers_is_forgiven_and_hides_no_later_one():
    divergence = watched([*learning(300, random.Random(0)), 900, 40, 9, 7, 5])
    assert divergence.diverged and divergence.find_last_good([200, 300]) == 200
    watched([3.0] + [2.5] * 10, divergence, 306)
    assert not divergence.diverged and divergence.find_last_good([200, 300, 310]) == 310
    assert watched([5.0] * 3, divergence, 317).diverged


def test_one_normal_loss_is_no_recovery():
    assert watched([2.0] * 50 + [9, 9, 9, 2, 9, 2]).diverged


def test_harder_data_is_no_divergence_and_excuses_none():
    divergence = watched([2.0] * 50)
    divergence.reset_baseline()
    assert not watched([7.0] * 50, divergence, 51).diverged
    assert watched([12.0] * 5, divergence, 101).diverged
    divergence.reset_baseline()
    assert watched([12.0] * 50, divergence, 106).diverged and divergence.good_step == 100


def test_the_margin_is_in_the_figures_units():
    negative_rewards = [-0.8] * 50 + [0.0] * 5
    assert watched(negative_rewards, margin=0.3).diverged and not watched(negative_rewards).diverged


def test_a_resumed_run_decides_as_an_unbroken_one():
    losses = [*learning(40, random.Random(0)), math.nan, math.inf, 20, 30, 40, 30]
    for cut in range(len(losses)):
        stored = json.dumps(asdict(watched(losses[:cut])), allow_nan=False)
        assert watched(losses[cut:], DivergenceDetector(**json.loads(stored)), cut + 1) == watched(losses)
