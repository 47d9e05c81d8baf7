"""A ladder's result: the law, its error on the largest rung, the forecasts, and what the rungs cannot tell."""

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from itertools import permutations
from statistics import fmean
from typing import Any

from llm_foundry.shared.training.scaling_law import LADDER_FORMAT, ScalingLaw
from llm_foundry.shared.utils.formatting import format_list
from llm_foundry.tools.experiments.ladder.fit import LEVEL, LadderPoint, LawFit
from llm_foundry.tools.experiments.ladder.settings import ForecastTarget

_FAR, _FAR_IN_RATIO = 10, 3  # times the rungs' range
_REPEATED = 2  # epochs; fewer cost too little to be measured
_MEANINGS = {
    "alpha": "the gain from parameters",
    "beta": "the gain from tokens",
    "rd_star": "the worth of repeated tokens",
    "rn_star": "the worth of parameters beyond what the text needs",
    "gamma": "how much more a larger model gains from tokens",
}


@dataclass(frozen=True)
class HeldOutRung:
    """The largest rung, and its loss by a law that was fitted without it."""

    rung: str
    loss: float
    forecast: float
    error: float


@dataclass(frozen=True)
class LossForecast:
    """The loss that one run will have."""

    parameters: int
    tokens: int
    unique_tokens: int
    flops: float
    times_compute: float
    """Of the largest rung's."""
    loss: float
    low: float
    high: float
    notes: list[str]


@dataclass(frozen=True)
class LadderResult:
    """The content of ladder.json."""

    law: ScalingLaw
    noise: float
    held_out: HeldOutRung
    forecasts: list[LossForecast]
    notes: list[str]
    points: list[LadderPoint]
    tokenizer: str | None = None
    """The hash of its vocabulary. Losses per token hold for no other."""
    seq_len: int | None = None

    @classmethod
    def of(cls, points: list[LadderPoint], targets: Sequence[ForecastTarget], unique_tokens: int) -> "LadderResult":
        """`unique_tokens` stands in for those that a target does not name."""
        fit, held_out = LawFit.of(points), _hold_out_largest(points)
        forecasts = []
        for target in targets:
            counts = target.parameters, target.tokens, target.unique_tokens or unique_tokens
            loss, reach = fit.forecast(*counts)
            reach = max(reach, abs(math.log1p(held_out.error)))  # the law's own error is no noise that averages out
            flops = 6.0 * target.parameters * target.tokens
            times = flops / max(each.flops for each in points)
            interval = loss * math.exp(-min(reach, 10)), loss * math.exp(min(reach, 10))
            forecasts.append(LossForecast(*counts, flops, times, loss, *interval, _note_distance(points, *counts)))
        return cls(fit.law, fit.noise, held_out, forecasts, _note_gaps(points, fit), points)

    def to_record(self) -> dict[str, Any]:
        return LADDER_FORMAT | {"level": LEVEL} | asdict(self)


def _hold_out_largest(points: list[LadderPoint]) -> HeldOutRung:
    """Leave it out at every seed and subset, or its twins would give it away."""
    largest = max(points, key=lambda each: (each.subset is None, each.flops))
    rest = [each for each in points if each.size != largest.size or each.tokens < 0.99 * largest.tokens]
    forecast = float(LawFit.of(rest).law.predict_loss(*largest.counts))
    loss = fmean(each.loss for each in points if each.rung == largest.rung)
    return HeldOutRung(largest.rung, loss, forecast, forecast / loss - 1)


def _count_most_epochs(points: list[LadderPoint]) -> float:
    return max(each.tokens / each.unique_tokens for each in points)


def _note_gaps(points: list[LadderPoint], fit: LawFit) -> list[str]:
    notes, undetermined = [], fit.list_undetermined()
    if _count_most_epochs(points) < _REPEATED:
        notes.append("No rung reads its text twice, so rd_star is the published value or near it. Add subsets.")
        undetermined = [name for name in undetermined if name != "rd_star"]
    for name in undetermined:
        notes.append(f"The rungs do not determine {name}, {_MEANINGS[name]}. It leans on the published value.")
    pairs = (pair for pair in permutations(points, 2) if pair[0].stable_part == pair[1].stable_part)
    if risen := sorted({one.rung for one, other in pairs if one.tokens > other.tokens and one.loss > other.loss}):
        notes.append(f"Longer training raised the loss of {format_list(risen)}. The law cannot describe overfitting.")
    return notes


def _note_distance(points: list[LadderPoint], parameters: int, tokens: int, unique_tokens: int) -> list[str]:
    notes = []
    ratios = [each.tokens / each.parameters for each in points]
    measures: list[tuple[str, float, list[float], int]] = [
        ("parameters", parameters, [each.parameters for each in points], _FAR),
        ("tokens", tokens, [each.tokens for each in points], _FAR),
        ("tokens per parameter", tokens / parameters, ratios, _FAR_IN_RATIO),
    ]
    for name, value, rungs, far in measures:
        if value > far * max(rungs):
            notes.append(f"Far outside the rungs: it has {value / max(rungs):,.0f} times the most {name} of any.")
        elif value < min(rungs) / far:
            notes.append(f"Far outside the rungs: it has 1/{min(rungs) / value:,.0f} of the fewest {name} of any.")
    if (epochs := tokens / unique_tokens) > max(_REPEATED, 1.5 * (most := _count_most_epochs(points))):
        notes.append(f"It has {epochs:,.1f} epochs and no rung more than {most:.1f}, so their cost is not measured.")
    return notes
