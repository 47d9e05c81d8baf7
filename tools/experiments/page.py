"""An experiment's page: its verdicts, each seed's scores, and each variant's curves beside the baseline's."""

from dataclasses import dataclass
from statistics import fmean

from llm_foundry.shared.utils.formatting import format_number
from llm_foundry.tools.curves.history import RunHistory, Series
from llm_foundry.tools.curves.summary import find_loss_limit
from llm_foundry.tools.experiments.grid import ExperimentGrid
from llm_foundry.tools.experiments.ladder.chart import make_ladder_chart
from llm_foundry.tools.experiments.ladder.forecast import LadderResult
from llm_foundry.tools.experiments.mixture_report import MixtureReport
from llm_foundry.tools.experiments.results import RunResult
from llm_foundry.tools.experiments.tables import describe_intervals, format_figures
from llm_foundry.tools.experiments.verdicts import BETTER, UNDECIDED, WORSE, VariantVerdict
from llm_foundry.tools.reporting.charts import Chart, make_chart
from llm_foundry.tools.reporting.rendering import render_template

_CURVES = {"eval_bits_per_byte": "Validation bits per byte", "reward": "Reward", "loss": "Training loss"}
_COLOURS = {BETTER: "kept", WORSE: "lost", UNDECIDED: "faint"}
Rows = dict[tuple[str, str | None], list[RunResult]]
"""Each variant's runs at each size, by seed."""


@dataclass(frozen=True)
class VerdictBar:
    """A verdict as it is drawn. Places are percentages of the width."""

    verdict: VariantVerdict
    figures: tuple[str, str, str, str]
    colour: str
    end: float
    interval: list[float]


def render_experiment(
    grid: ExperimentGrid,
    results: list[RunResult],
    verdicts: list[VariantVerdict],
    ladder: LadderResult | None = None,
    mixture: MixtureReport | None = None,
) -> str:
    rows: Rows = {}
    for result in results:
        rows.setdefault((result.run.variant, result.run.size), []).append(result)
    by_task: dict[tuple[str, str], list[VariantVerdict]] = {}
    for verdict in verdicts:
        by_task.setdefault((verdict.task, verdict.metric), []).append(verdict)
    seeds = list(dict.fromkeys(result.run.seed for result in results))
    unfinished = [result for result in results if result.state != "finished"]
    headline = [
        ("variants", str(len(grid.variants))),
        ("seeds", str(len(seeds))),
        ("runs finished", f"{len(results) - len(unfinished)} of {len(results)}"),
        ("differences decided", f"{sum(each.verdict != UNDECIDED for each in verdicts)} of {len(verdicts)}"),
    ]
    return render_template(
        "experiment.jinja",
        grid=grid,
        mixture=mixture,
        headline=headline,
        unfinished=unfinished,
        panels={task: _make_bars(own) for task, own in by_task.items()},
        method=describe_intervals(verdicts[0].comparisons) if verdicts else "",
        seeds=seeds,
        scores=_make_score_tables(rows),
        ladder=ladder,
        ladder_chart=ladder and make_ladder_chart(ladder),
        curves=_make_curves(grid.baseline, rows),
    )


def _make_bars(verdicts: list[VariantVerdict]) -> list[VerdictBar]:
    """One task's differences share a scale, with 0 in its middle."""
    reach = max(abs(end or 0) for each in verdicts for end in (each.difference, each.low, each.high)) or 1

    def place(value: float) -> float:
        return round(50 + 50 * value / reach, 2)

    bars = []
    for each in verdicts:
        interval = [place(end) for end in (each.low, each.high) if end is not None]
        bars.append(VerdictBar(each, format_figures(each), _COLOURS[each.verdict], place(each.difference), interval))
    return bars


def _make_score_tables(rows: Rows) -> dict[tuple[str, str], list[list[str]]]:
    """Return for each compared score a row for each variant: its name, its seeds, their mean, and its tokens."""
    tables: dict[tuple[str, str], list[list[str]]] = {}
    for task in sorted({task for runs in rows.values() for run in runs for task in run.compared}):
        for runs in rows.values():
            values = [run.compared[task].value if task in run.compared else None for run in runs]
            known = [value for value in values if value is not None]
            cells = ["–" if value is None else f"{value:.4f}" for value in (*values, fmean(known) if known else None)]
            tokens = next((format_number(run.tokens) for run in runs if run.tokens), "–")
            tables.setdefault(task, []).append([runs[0].run.row, *cells, tokens])
    return tables


def _make_curves(baseline: str, rows: Rows) -> dict[str, list[Chart]]:
    curves: dict[str, list[Chart]] = {}
    for key, title in _CURVES.items():
        texts = {row: [each.run.validation for each in runs] for row, runs in rows.items()}
        apart = {row for row in rows if key.startswith("eval_") and texts[row] != texts[baseline, row[1]]}
        for (variant, size), runs in rows.items():
            if variant == baseline and any(row[0] != baseline and row[1] == size for row in rows.keys() - apart):
                continue
            pair, label = {variant: runs, baseline: rows[baseline, size]}, runs[0].run.row
            if (variant, size) in apart:
                pair, label = {variant: runs}, f"{label}, on other text than {baseline}"
            histories = {name: [run.history for run in own if run.history] for name, own in pair.items()}
            series = {name: mean for name, own in histories.items() if (mean := _average(own, key))}
            if variant in series:
                top = find_loss_limit([each for own in histories.values() for each in own]) if key == "loss" else None
                curves.setdefault(title, []).append(make_chart(label, series, top=top))
    return curves


def _average(histories: list[RunHistory], key: str) -> Series:
    """Return the mean over seeds, at the steps that all have."""
    own = [history.series[key] for history in histories if key in history.series]
    steps = [step for step in own[0] if all(step in series for series in own)] if own else []
    return {step: fmean(series[step] for series in own) for step in steps}
