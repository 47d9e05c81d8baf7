"""Fits the scaling law to a ladder's losses, by least squares on their logarithms, and forecasts with an interval."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy import linalg, optimize, stats

from llm_foundry.shared.training.scaling_law import PUBLISHED_LAW, ScalingLaw

LEVEL = 0.95
_CORRELATION = 0.8  # of two cooldowns from one stable part; a few rungs are too few to estimate it
_FIRST_NOISE, _LEAST_NOISE = 3e-3, 1e-5
# The fitted values are E and logarithms: of the middle rung's loss above E, of the ratio of its two terms, and of these
# constants. Each constant has a wide normal prior around the published one, which decides where the rungs do not.
_CONSTANTS = ("alpha", "beta", "rd_star", "rn_star", "gamma")
_PRIOR_MEAN, _PRIOR_WIDTH = np.log([getattr(PUBLISHED_LAW, name) for name in _CONSTANTS]), 1.0
_BOUNDS = [0, -10, -10, *np.log([0.02, 0.02, 0.01, 0.01, 0.1])], [np.inf, 5, 10, *np.log([3, 3, 1e4, 1e4, 3])]

Array = NDArray[np.float64]


@dataclass(frozen=True)
class LadderPoint:
    """A finished rung at one seed."""

    rung: str
    size: str
    subset: float | None
    seed: int
    parameters: int
    tokens: int
    unique_tokens: int
    """The different ones among its tokens."""
    loss: float

    @property
    def counts(self) -> tuple[int, int, int]:
        return self.parameters, self.tokens, self.unique_tokens

    @property
    def stable_part(self) -> tuple[str, float | None, int]:
        return self.size, self.subset, self.seed

    @property
    def flops(self) -> float:
        return 6.0 * self.parameters * self.tokens


@dataclass(frozen=True)
class LawFit:
    """A fitted law, with the uncertainty of its values."""

    values: Array
    middle: Array
    """The rungs' geometric means of parameters and of tokens."""
    covariance: Array
    noise: float
    """The standard deviation of one run's loss around the law, as a share of it."""
    freedom: float

    @classmethod
    def of(cls, points: Sequence[LadderPoint]) -> "LawFit":
        counts, losses = np.array([each.counts for each in points], float).T, np.array([each.loss for each in points])
        middle = np.exp(np.log(counts[:2]).mean(axis=1))
        related = np.array([[one.stable_part == other.stable_part for other in points] for one in points])
        correlations = _CORRELATION * related + (1 - _CORRELATION) * np.eye(len(points))
        whiten = linalg.inv(linalg.cholesky(correlations, lower=True))

        def weigh_errors(values: Array, noise: float) -> Array:
            errors = whiten @ np.log(_make_law(values, middle).predict_loss(*counts) / losses)
            return np.concatenate([errors / noise, (values[3:] - _PRIOR_MEAN) / _PRIOR_WIDTH])

        mean, noise = losses.mean(), _FIRST_NOISE
        starts = [
            np.array([floor * mean, *np.log([(1 - floor) * mean, ratio]), *_PRIOR_MEAN])
            for floor, ratio in product((0.3, 0.7), (0.3, 1.5))
        ]
        for _ in range(3):  # the noise weighs the rungs against the priors, and is itself known only from a fit
            fits = (optimize.least_squares(weigh_errors, x, bounds=_BOUNDS, ftol=1e-6, args=[noise]) for x in starts)
            best = min(fits, key=lambda fit: fit.cost)
            slopes, errors = best.jac[: len(points)] * noise, best.fun[: len(points)] * noise
            freedom = max(len(points) - float(np.trace(slopes @ _invert(slopes, noise) @ slopes.T)) / noise**2, 1)
            starts, noise = [best.x], max(float(errors @ errors / freedom) ** 0.5, _LEAST_NOISE)
        return cls(best.x, middle, _invert(slopes, noise), noise, freedom)

    @property
    def law(self) -> ScalingLaw:
        return _make_law(self.values, self.middle)

    def forecast(self, parameters: float, tokens: float, unique_tokens: float) -> tuple[float, float]:
        """Return one run's loss, and half the width of its interval on a logarithmic scale, by the delta method."""

        def predict(values: ArrayLike) -> float:
            return float(np.log(_make_law(values, self.middle).predict_loss(parameters, tokens, unique_tokens)))

        slopes = optimize.approx_fprime(self.values, predict)
        error = (slopes @ self.covariance @ slopes + self.noise**2) ** 0.5
        return float(np.exp(predict(self.values))), float(error * stats.t.ppf((1 + LEVEL) / 2, self.freedom))

    def list_undetermined(self) -> list[str]:
        """Return the constants whose prior the rungs have not narrowed by half."""
        widths = np.sqrt(np.diag(self.covariance))[3:]
        return [name for name, width in zip(_CONSTANTS, widths, strict=True) if width > _PRIOR_WIDTH / 2]


def _make_law(values: ArrayLike, middle: Array) -> ScalingLaw:
    floor, *logarithms = np.asarray(values).tolist()
    above, ratio, alpha, beta, rd_star, rn_star, gamma = np.exp(logarithms).tolist()
    (size, data), term = middle.tolist(), above ** (1 / gamma) / (1 + ratio)
    return ScalingLaw(floor, ratio * term * size**alpha, alpha, term * data**beta, beta, rd_star, rn_star, gamma)


def _invert(slopes: Array, noise: float) -> Array:
    """Return the values' covariance, from the rungs and the priors. The first three have next to none."""
    priors = np.diag([1e-4] * 3 + [_PRIOR_WIDTH**-2] * len(_CONSTANTS))
    return np.asarray(linalg.inv(slopes.T @ slopes / noise**2 + priors))
