"""The report's pictures. Bands and bars are one standard error, except in a comparison.

Curves are over training tokens, or over steps if a run has no token counts. Single models are dashed lines.
"""

import math
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from llm_foundry.evals.reporting.comparison import MEAN_BITS, MEAN_SCORE, ModelComparison, ScoreDifference
from llm_foundry.evals.reporting.leaderboard import Leaderboard, ModelRow, TaskMetric
from llm_foundry.shared.stages.output_dir import OutputDir
from llm_foundry.shared.stages.plots import save_figure
from llm_foundry.shared.utils.formatting import format_magnitude

Score = Callable[[ModelRow], tuple[float, float | None] | None]
_ACROSS, _MOST_PANELS = 3, 60
_VERDICTS = {"better": "tab:green", "worse": "tab:red"}


def draw_all(folder: OutputDir, board: Leaderboard, comparisons: list[ModelComparison]) -> dict[str, str]:
    """Return each picture's title, by its file name."""
    has_curves = any(model.is_one_of_many for model in board.models)
    draw, titles = _draw_curves if has_curves else _draw_bars, {}
    height = 3.0 if has_curves else 1.1 + 0.3 * len(board.models)
    ranked = board.ranked_tasks
    if (is_bits := any(task.is_bits for task in ranked)) or any(task.chance is not None for task in ranked):
        mean = partial(ModelRow.mean_bits if is_bits else ModelRow.mean, tasks=ranked)
        with save_figure(folder, "mean.png", (8, height + 1)) as axes:
            draw(axes, board, lambda each: mean(each) if each in board.rank_keys else None, None if is_bits else 0)
            axes.set_title("Mean bits per byte" if is_bits else "Mean score, from 0 for a guesser to 100")
            _add_legend(axes.figure, [axes])
        titles["mean.png"] = "The mean score"
    tasks = board.tasks[:_MOST_PANELS]
    across = min(_ACROSS, len(tasks))
    down = math.ceil(len(tasks) / across)
    with save_figure(folder, "tasks.png", (max(4.2 * across, 7), height * down + 0.5)) as whole:
        (canvas := whole.figure).clear()
        for number, task in enumerate(tasks):
            axes = canvas.add_subplot(down, across, number + 1)
            draw(axes, board, partial(_get_score, task), None if task.chance is None else 100 * task.chance)
            unit = ", %" if task.chance is not None else "" if task.higher_is_better else ", lower is better"
            axes.set_title(f"{_shorten(task.name, 46)}\n{task.metric}{unit}", fontsize=10)
            if not has_curves and number % across:
                axes.tick_params(labelleft=False)
        _add_legend(canvas, canvas.axes)
    titles["tasks.png"] = "Each task's score"
    for number, comparison in enumerate(comparisons, 1):
        if _draw_forest_plot(folder, name := f"comparison-{number}.png", comparison):
            titles[name] = "Differences with their intervals"
    return titles


def _shorten(name: object, most: int = 36) -> str:
    whole = " ".join(str(name).split())
    return whole if len(whole) <= most else f"…{whole[1 - most :]}"


def _get_score(task: TaskMetric, model: ModelRow) -> tuple[float, float | None] | None:
    cell, scale = model.cells.get(task.name), 1 if task.chance is None else 100
    return (scale * cell.value, scale * (cell.stderr or 0)) if cell else None


def _add_legend(canvas: Any, panels: list[Any]) -> None:
    lines = {line.get_gid(): line for axes in panels for line in axes.lines if line.get_gid()}
    if lines:
        names = [f" {_shorten(name)}" for name in lines]  # matplotlib hides a label that starts with _
        canvas.legend(lines.values(), names, loc="outside lower center", ncols=min(len(lines), 3), frameon=False)


def _draw_curves(axes: Any, board: Leaderboard, score: Score, chance: float | None) -> None:
    by_tokens = all(model.tokens is not None for model in board.models if model.is_one_of_many)
    for number, (label, series) in enumerate(board.series.items()):
        style = {"color": f"C{number}", "gid": label}
        scored = [(each, own) for each in series if (own := score(each))]
        points = [(each.tokens if by_tokens else each.step, own[0], own[1] or 0) for each, own in scored]
        if points and len(series) == 1:
            axes.axhline(points[0][1], linestyle="--", linewidth=1.2, **style)
        elif points:
            x, y, error = np.array(points, float).T
            axes.plot(x, y, marker="o", markersize=4, **style)
            axes.fill_between(x, y - error, y + error, color=style["color"], alpha=0.15, linewidth=0)
    if chance is not None:
        axes.axhline(chance, color="grey", linestyle=":", gid="chance")
    axes.set_xlabel("training tokens" if by_tokens else "step")
    axes.xaxis.set_major_formatter(format_magnitude)
    axes.locator_params(axis="x", nbins=5, integer=True)
    axes.ticklabel_format(axis="y", useOffset=False)


def _draw_bars(axes: Any, board: Leaderboard, score: Score, chance: float | None) -> None:
    models = [model for _, model in board.ranking()]
    for row, model in enumerate(models):
        if own := score(model):
            axes.errorbar(own[0], row, xerr=own[1] or 0, fmt="o", color="C0", capsize=3)
    if chance is not None:
        axes.axvline(chance, color="grey", linestyle=":", gid="chance")
    axes.set_yticks(range(len(models)), map(_shorten, models))
    axes.set_ylim(len(models) - 0.5, -0.5)


def _draw_forest_plot(folder: OutputDir, name: str, comparison: ModelComparison) -> bool:
    """Draw the differences that share a scale: those in percent, or else the others."""
    drawn = [each for each in comparison.differences if each.interval]
    shares = [each for each in drawn if each.task.chance is not None]
    if not (drawn := shares or drawn):
        return False
    with save_figure(folder, name, (8, 1.4 + 0.3 * len(drawn))) as axes:
        _draw_intervals(axes, [("Mean" if each.is_mean else _shorten(each.task.name, 46), each) for each in drawn])
        axes.set_xlabel(f"difference{' in normalised points' * bool(shares)}, with its 95% interval")
        axes.figure.suptitle(f"{_shorten(comparison.other)} against {_shorten(comparison.baseline)}")
    return True


def draw_languages(folder: OutputDir, name: str, means: list[tuple[str, ScoreDifference]]) -> None:
    """Draw each language's change in score beside its change in bits per byte."""
    labels = {MEAN_SCORE: "change in score, in points", MEAN_BITS: "change in bits per byte, lower is better"}
    panels = defaultdict(list)
    for language, mean in means:
        if mean.interval:
            panels[labels[mean.task]].append((language, mean))
    if not panels:
        return
    with save_figure(folder, name, (9, 1.2 + 0.35 * max(map(len, panels.values())))) as whole:
        (canvas := whole.figure).clear()
        for number, (label, own) in enumerate(panels.items(), 1):
            _draw_intervals(axes := canvas.add_subplot(1, len(panels), number), own)
            axes.set_xlabel(label)


def _draw_intervals(axes: Any, named: list[tuple[str, ScoreDifference]]) -> None:
    for row, (_, each) in enumerate(named):
        scale = 1 if each.task.chance is None else 100 / (1 - each.task.chance)
        colour = _VERDICTS.get(each.verdict, "grey")
        axes.plot(np.multiply(each.interval or (), scale), [row, row], color=colour, linewidth=2)
        axes.plot(each.value * scale, row, "D" if each.is_mean else "o", color=colour)
    axes.axvline(0, color="black", linewidth=0.8)
    axes.set_yticks(range(len(named)), [name for name, _ in named])
    axes.set_ylim(len(named) - 0.5, -0.5)
