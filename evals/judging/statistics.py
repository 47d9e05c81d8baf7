"""Win rates, the effects of position and length, and agreement. Every interval is of 95%, over prompts.

Prompts are taken to be independent. The length-controlled win rate is a logistic regression of the score on (a - b) /
(a + b), for lengths in characters, read off at a = b. It needs five prompts on which the first reply is not the longer,
and five on which the second is not.

For agreement, the judge's decision is a win above a score of 0.5. If the labels only ever favour one side, as in a
preference file, plain kappa would be 0 for any judge, so each pair also counts with its sides exchanged. Kappa's
bootstrap adds a quarter of a prompt to each cell.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.special import expit
from scipy.stats import norm
from sklearn.linear_model import LogisticRegression

Array = NDArray[np.float64]

Z = float(norm.ppf(0.975))
MIN_OVERLAP = 5  # prompts on which each model is not the longer one; with fewer, length and model cannot be told apart
_SLOPE_VARIANCE = 100.0  # of a weak prior, which keeps the fit finite if length decides every verdict
_OUTCOMES = (1.0, 0.5, 0.0)
_DRAWS = 4000


def estimate_rate(scores: Array) -> tuple[float | None, list[float] | None]:
    """Return the mean of scores between 0 and 1, and its interval.

    That is Agresti and Coull's, with the scores' own variance so that ties narrow it. About two wins and two losses
    are added. A bootstrap would call five wins of five a certainty.
    """
    if not len(scores):
        return None, None
    count = len(scores) + Z**2
    centre, square = ((np.sum(scores**power) + Z**2 / 2) / count for power in (1, 2))
    half, rate = Z * np.sqrt((square - centre**2) / count), float(scores.mean())
    return rate, _clip_interval(rate, centre - half, centre + half)


def _clip_interval(value: float, low: float, high: float, least: float = 0) -> list[float]:
    return [float(np.clip(low, least, value)), float(np.clip(high, value, 1))]


def measure_position(by_order: Array) -> dict[str, Any]:
    """`by_order` is (prompts, 2): the first model's score when it is shown first, and when it is shown second."""
    as_first, as_second = by_order.T
    rate, interval = estimate_rate((as_first + 1 - as_second) / 2)
    return {
        "first_shown_win_rate": rate,
        "interval": interval,
        "biased": bool(interval and not interval[0] <= 0.5 <= interval[1]),
        "consistent": estimate_rate((as_first == as_second) * 1.0)[0],
        "decided_by_position": estimate_rate((abs(as_first - as_second) == 1) * 1.0)[0],
        "win_rate_shown_first": estimate_rate(as_first)[0],
        "win_rate_shown_second": estimate_rate(as_second)[0],
    }


def measure_length(scores: Array, lengths: Array, forfeited: Array) -> dict[str, Any]:
    """`scores` and `lengths`, (prompts, 2), are of the judged prompts. `forfeited` has the other prompts' scores."""
    difference = (lengths[:, 0] - lengths[:, 1]) / lengths.sum(1)
    rate, interval = estimate_rate(np.where(difference > 0, scores, 1 - scores)[difference != 0])
    controlled, controlled_interval = _control_length(scores, difference, forfeited)
    return {
        "mean_characters": lengths.mean(0).tolist() if len(lengths) else None,
        "longer_win_rate": rate,
        "interval": interval,
        "controlled_win_rate": controlled,
        "controlled_interval": controlled_interval,
    }


def _control_length(scores: Array, difference: Array, forfeited: Array) -> tuple[float | None, list[float] | None]:
    """Return the win rate that a logistic regression predicts for replies of equal length. Forfeits still count."""
    if min(np.sum(difference <= 0), np.sum(difference >= 0)) < MIN_OVERLAP:
        return None, None
    if np.ptp(scores) == 0 or not difference.any():
        return estimate_rate(np.concatenate([scores, forfeited]))
    x = difference / np.sqrt(np.mean(difference**2))
    # A score of 0.75 is three quarters of a win and one of a loss.
    outcomes, weights = np.repeat([1, 0], len(x)), np.concatenate([scores, 1 - scores])
    fit = LogisticRegression(C=_SLOPE_VARIANCE, tol=1e-8, max_iter=1000).fit(np.tile(x, 2)[:, None], outcomes, weights)
    intercept, design = fit.intercept_[0], np.stack([np.ones_like(x), x])
    fitted = expit(intercept + fit.coef_[0, 0] * x)
    information = design * fitted * (1 - fitted) @ design.T + np.diag([0, 1 / _SLOPE_VARIANCE])
    low, equal, high = expit(intercept + Z * np.sqrt(np.linalg.inv(information)[0, 0]) * np.array([-1, 0, 1]))
    overall = np.concatenate([np.full(len(x), equal), forfeited])
    rate, share, of_forfeits = float(overall.mean()), len(x) / len(overall), Z * overall.std() / np.sqrt(len(overall))
    below, above = np.hypot(share * np.array([equal - low, high - equal]), of_forfeits)
    return rate, _clip_interval(rate, rate - below, rate + above)


def measure_agreement(labels: Array, decisions: Array) -> dict[str, Any]:
    """Compare people's wins, ties and losses with the judge's."""
    table = np.array([[np.sum((labels == row) & (decisions == column)) for column in _OUTCOMES] for row in _OUTCOMES])
    agrees, is_decided = (labels == decisions) * 1.0, (labels != 0.5) & (decisions != 0.5)
    rate, interval = estimate_rate(agrees)
    kappa, kappa_interval = _estimate_kappa(table)
    return {
        "labelled": len(labels),
        "rate": rate,
        "interval": interval,
        "rate_without_ties": estimate_rate(agrees[is_decided])[0],
        "kappa": kappa,
        "kappa_interval": kappa_interval,
        "table": table.tolist(),
    }


def _estimate_kappa(table: NDArray[np.int64]) -> tuple[float | None, list[float] | None]:
    """Return Cohen's kappa, and an interval by the Bayesian bootstrap. The rows of `table` are people's labels."""
    used = np.asarray(table.any(1))
    if not (used[0] or used[2]):
        return None, None
    # A quarter of a prompt in each cell, so that one which is empty by luck still counts.
    tables = np.concatenate(
        [[table], np.random.default_rng(0).gamma(table + 0.25 * used[:, None], size=(_DRAWS, 3, 3))]
    )
    if not (used[0] and used[2]):
        # In a preference file the first reply always wins, and kappa would be 0 for any judge. Mirror each pair.
        tables = tables + tables[:, ::-1, ::-1]
    shares = tables / tables.sum((1, 2), keepdims=True)
    by_chance = (shares.sum(1) * shares.sum(2)).sum(1)
    kappas = (shares.trace(axis1=1, axis2=2) - by_chance) / (1 - by_chance)
    low, high = np.quantile(kappas[1:], [0.025, 0.975])
    return float(kappas[0]), _clip_interval(kappas[0], low, high, least=-1)
