"""FineTasks' four criteria for a task's curves over training (Kydlíček et al., 2024).

Two are stricter here, for runs with few checkpoints and tasks with few items: a rise must be more than luck, and the
distance from chance must also exceed the error of the items.

The rise is a mean over runs, tested at the 5% level. A metric without a chance level must be that far from the first
checkpoint's. The noise is a mean over steps. Without seeds it is a run's scatter around its own trend, which misses a
seed's lasting luck. The order is measured over the second half of training.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from statistics import fmean
from typing import Any

import numpy as np
from scipy import stats

from llm_foundry.evals.selection.options import SelectionOptions

MIN_CHECKPOINTS = 4  # three are in order by luck once in six times

Curve = dict[int, float]
"""One run's score at each step, in the order of the steps."""


@dataclass(frozen=True)
class TaskCriteria:
    """How one metric of a task behaves over training."""

    rise: float
    """Spearman's correlation between the step and how good the score is, as a mean over runs."""
    rise_p: float
    """The probability of such a rise if the order of the scores were random."""
    noise: float
    is_seed_noise: bool
    """Whether it is the standard deviation between seeds, or else the scatter of a run around its own trend."""
    snr: float
    distance: float
    """Of the best model from chance, or from its first checkpoint if there is no chance level, in standard errors."""
    order: float | None
    """Kendall's tau between the models' orders at consecutive steps of the second half. None for a single model."""

    def list_failures(self, wanted: SelectionOptions) -> list[str]:
        passes = {
            "no rise": self.rise >= wanted.min_rise and self.rise_p < 0.05,
            "noisy": self.snr >= wanted.min_snr,
            "near chance": self.distance >= wanted.min_distance,
            "unstable order": wanted.min_order is None or self.order is None or self.order >= wanted.min_order,
        }
        return [failure for failure, has_passed in passes.items() if not has_passed]


def measure(models: list[list[Curve]], chance: float | None, higher_is_better: bool, item_error: float) -> TaskCriteria:
    """Take each model's curves, one for each seed. `item_error` is the standard error of a final score."""
    runs, sign = [curve for seeds in models for curve in seeds], 1 if higher_is_better else -1
    rises = [sign * _correlate(stats.spearmanr, [*curve], [*curve.values()]) for curve in runs]
    by_luck = math.sqrt(sum(1 / (len(curve) - 1) for curve in runs))  # the standard deviation of their sum
    spreads = [
        np.std([curve[step] for curve in seeds], ddof=1)
        for seeds in models
        if seeds[1:]
        for step in _share_steps(seeds)
    ]
    noise = fmean(spreads or map(_measure_scatter, runs))
    firsts, lasts = ([fmean(curve[end(curve)] for curve in seeds) for seeds in models] for end in (min, max))
    if chance is None:  # both ends have noise, and their items are the same
        gain, error = (
            max(sign * (last - first) for first, last in zip(firsts, lasts, strict=True)),
            math.sqrt(2) * noise,
        )
    else:
        gain, error = max(lasts) - chance, max(noise, item_error)
    return TaskCriteria(
        rise=fmean(rises),
        rise_p=float(stats.norm.sf(sum(rises) / by_luck)),
        noise=noise,
        is_seed_noise=bool(spreads),
        snr=_divide(abs(fmean(lasts)), noise),
        distance=_divide(gain, error),
        order=_measure_order(models),
    )


def _share_steps(curves: list[Curve]) -> list[int]:
    return [step for step in curves[0] if all(step in curve for curve in curves)]


def _measure_scatter(curve: Curve) -> float:
    """Estimate noise from each score's distance to the line through its neighbours, where the curve has flattened."""
    steps, scores = np.array([*curve], float), np.array([*curve.values()])
    left = (steps[2:] - steps[1:-1]) / (steps[2:] - steps[:-2])
    misses = left * scores[:-2] + (1 - left) * scores[2:] - scores[1:-1]
    variances = misses**2 / (1 + left**2 + (1 - left) ** 2)
    return math.sqrt(variances[len(variances) // 3 :].mean())


def _measure_order(models: list[list[Curve]]) -> float | None:
    steps = _share_steps([curve for seeds in models for curve in seeds])
    if len(models) < 2 or len(steps) < 2:
        return None
    late = steps[(len(steps) - 1) // 2 :]
    scores = ([fmean(curve[step] for curve in seeds) for seeds in models] for step in late)
    return fmean(_correlate(stats.kendalltau, *pair) for pair in pairwise(scores))


def _correlate(method: Callable[..., Any], first: Sequence[float], second: Sequence[float]) -> float:
    """A constant goes with nothing."""
    return float(method(first, second).statistic) if len({*first}) > 1 and len({*second}) > 1 else 0.0


def _divide(signal: float, noise: float) -> float:
    return signal / max(noise, 1e-9)
