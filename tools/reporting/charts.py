"""Charts as geometry. Places are percentages of the plot, so that it stretches while its text keeps its size.

A curve of more than 400 points is drawn as means, with a band from the minimum to the maximum.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from llm_foundry.shared.utils.formatting import format_magnitude
from llm_foundry.tools.curves.history import Series
from llm_foundry.tools.curves.summary import downsample
from llm_foundry.tools.reporting.formatting import format_percent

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
    gap = find_tick_spacing(high - low)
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
    ticks = range(0, last + 1, max(1, int(find_tick_spacing(last))))
    across = [(round(100 * step / last, 2), format_magnitude(step)) for step in ticks]
    up = [(round(100 - 100 * count / (len(marks) - 1), 2), format_magnitude(mark)) for count, mark in enumerate(marks)]
    return Chart(title, lines, across, up)


@dataclass(frozen=True)
class Histogram:
    """Stacked bars, ready for the page's template."""

    layers: dict[str, str]
    outline: str
    limit: float | None
    cut_off: Ticks
    """The place and the share of a bar that leaves the plot."""
    x_ticks: Ticks
    y_ticks: Ticks


def make_histogram(
    edges: list[float], is_log: bool, layers: dict[str, list[float]], other: list[float] | None, limit: float | None
) -> Histogram:
    """Draw shares of documents, and `other` as an outline. One bar that dwarfs the rest, as at zero, is cut off."""
    scale: Any = np.log10 if is_log else np.asarray

    def place(value: float) -> float:
        low, high = scale(edges[0]), scale(edges[-1])
        return round(float(100 * (scale(max(value, edges[0])) - low) / (high - low)), 2)

    tops = np.cumsum([np.zeros(len(edges) - 1), *layers.values()], axis=0)
    tops, outline = tops / tops[-1].sum(), np.array(other) / sum(other) if other else tops[0]
    second, first = np.sort([0, *np.maximum(tops[-1], outline)])[-2:]
    high = 1.3 * second if first > 3 * second > 0 else first
    gap = find_tick_spacing(100 * high) / 100
    top, xs = gap * (marks := math.ceil(high / gap - 1e-9)), list(map(place, edges))
    heights = np.round(100 - 100 * np.minimum([*tops, outline], top) / top, 2).tolist()
    paths = {}
    for name, below, above in zip(layers, heights, heights[1:], strict=False):
        bars = [bar for bar in zip(xs, xs[1:], below, above, strict=False) if bar[2] != bar[3]]
        paths[name] = "".join(
            f"M{left + 0.1:g},{foot:g}V{head:g}H{right - 0.1:g}V{foot:g}Z" for left, right, foot, head in bars
        )
    steps = [(x, y) for left, right, y in zip(xs, xs[1:], heights[-1], strict=False) for x in (left, right)]
    cut_off = [(round((xs[n] + xs[n + 1]) / 2, 2), format_percent(tops[-1][n])) for n in np.flatnonzero(tops[-1] > top)]
    if is_log:
        ticks = [edge for edge in edges if math.log10(edge).is_integer()]
    else:
        step = find_tick_spacing(edges[-1] - edges[0])
        ticks = [step * count for count in range(math.ceil(edges[0] / step), math.floor(edges[-1] / step + 1e-9) + 1)]
    across = [(place(tick), "≤" * (is_log and tick == 1) + format_magnitude(tick)) for tick in ticks]
    up = [(round(100 - 100 * count / marks, 2), f"{100 * gap * count:g}%") for count in range(marks + 1)]
    return Histogram(paths, _path(steps) if other else "", None if limit is None else place(limit), cut_off, across, up)


def find_tick_spacing(span: float) -> float:
    """Return a round distance that cuts a span into at most five parts."""
    power = 10.0 ** math.floor(math.log10(span / 5))
    return next(power * times for times in (1, 2, 5, 10) if span / (power * times) <= 5.001)


def _path(points: Iterable[tuple[float, float]]) -> str:
    return " ".join(f"{x:g},{y:g}" for x, y in points)
