"""Line charts as geometry. Places are percentages of the plot, so that it stretches while its text keeps its size."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from llm_foundry.shared.utils.formatting import format_magnitude
from llm_foundry.tools.curves.history import Series
from llm_foundry.tools.curves.summary import downsample

_MOST_DOTS = 12
Ticks = list[tuple[float, str]]


@dataclass(frozen=True)
class ChartLine:
    """One series of a chart, as SVG coordinates."""

    label: str
    last: float
    points: str
    band: str
    dots: list[tuple[float, float]]


@dataclass(frozen=True)
class Chart:
    """A line chart, ready for the page's template."""

    title: str
    lines: list[ChartLine]
    x_ticks: Ticks
    y_ticks: Ticks
    x_label: str = "step"


def make_chart(title: str, series: dict[str, Series], from_zero: bool = False, top: float | None = None) -> Chart:
    """Draw values by step. Those above `top` leave the plot."""
    every = [value for values in series.values() for value in values.values()]
    low, high = min(0, min(every)) if from_zero else min(every), max(every) if top is None else top
    if high - low <= 1e-6 * abs(high) + 1e-12:
        low, high = low - (abs(low) or 1) * 0.1 * (not from_zero), high + (abs(high) or 1) * 0.1
    gap = _tick_spacing(high - low)
    marks = [gap * count for count in range(math.floor(low / gap), math.ceil(high / gap) + 1)]
    last = max(1, *(max(values) for values in series.values()))

    def place(steps: Any, values: Any) -> Iterable[tuple[float, float]]:
        heights = 100 * (marks[-1] - np.asarray(values)) / (marks[-1] - marks[0])
        return zip(np.round(100 * steps / last, 2).tolist(), np.round(heights.clip(-1000), 2).tolist(), strict=True)

    lines = []
    for label, values in series.items():
        steps, means, band = downsample(np.array(list(values), float), np.array(list(values.values()), float))
        outline = [*place(steps, band[0]), *place(steps[::-1], band[1][::-1])] if band else []
        points = list(place(steps, means))
        dots = [point for point in points if len(points) <= _MOST_DOTS and point[1] >= 0]
        lines.append(ChartLine(label, values[max(values)], _path(points), _path(outline), dots))
    ticks = range(0, last + 1, max(1, int(_tick_spacing(last))))
    across = [(round(100 * step / last, 2), format_magnitude(step)) for step in ticks]
    up = [(round(100 - 100 * count / (len(marks) - 1), 2), format_magnitude(mark)) for count, mark in enumerate(marks)]
    return Chart(title, lines, across, up)


def _tick_spacing(span: float) -> float:
    """Return a round distance that cuts a span into at most five parts."""
    power = 10.0 ** math.floor(math.log10(span / 5))
    return next(power * times for times in (1, 2, 5, 10) if span / (power * times) <= 5.001)


def _path(points: Iterable[tuple[float, float]]) -> str:
    return " ".join(f"{x:g},{y:g}" for x, y in points)
