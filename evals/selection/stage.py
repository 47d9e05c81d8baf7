"""The selection as a stage: suite.toml, report.md, and the criteria as criteria.jsonl.

criteria.jsonl, in version 1, has a line for each task and metric: task, metric, chance, rise, rise_p, noise,
is_seed_noise, snr, distance, order, fails and kept. The suite names a user's files by their paths from its folder, but
a user's group by its name, so that needs its folder as --include-path.
"""

import json
import math
import os
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from llm_foundry.evals.benchmarks.catalogue import SuiteEntry
from llm_foundry.evals.reporting.comparison import list_mismatched_settings
from llm_foundry.evals.reporting.leaderboard import (
    Leaderboard,
    ModelRow,
    TaskMetric,
    TaskScore,
    choose_metric,
    read_leaderboard,
)
from llm_foundry.evals.reporting.output import check_output, run_replacing
from llm_foundry.evals.results.statistics import ANSWER_PROB
from llm_foundry.evals.selection.criteria import MIN_CHECKPOINTS, Curve, TaskCriteria, measure
from llm_foundry.evals.selection.options import SelectionOptions
from llm_foundry.shared.flags import OutputOptions
from llm_foundry.shared.stages.fingerprint import StageJob, settings_of
from llm_foundry.shared.stages.output_dir import OutputDir
from llm_foundry.shared.utils.errors import UserError, suggest
from llm_foundry.shared.utils.files import digest
from llm_foundry.shared.utils.formatting import escape_markdown, format_list, format_markdown_table
from llm_foundry.shared.utils.logs import log

FORMAT_VERSION = 1
# Tried after a task's own. Not the right answer's bits per byte, which fall with training even if labels are random.
_METRICS = ("acc_norm", "acc", ANSWER_PROB)
_SEED = re.compile(r"seed[-_= ]?\d+", re.IGNORECASE)

Run = list[ModelRow]


@dataclass(frozen=True)
class TaskVerdict:
    """One metric of a task, with its criteria and those that it fails."""

    score: TaskScore
    """A final one, which also says how the task was run."""
    criteria: TaskCriteria
    failures: list[str]


def select_tasks(inputs: list[Path], options: SelectionOptions, out: OutputOptions) -> None:
    check_output(inputs, out, "selected")
    board = read_leaderboard(inputs, None)
    models = _group_runs(board, options.seeds)
    verdicts = [verdict for task in board.tasks for verdict in _judge_task(task, models, options)]
    if not verdicts:
        raise UserError(
            f"No task has {' or '.join(options.metrics or ['a score'])} at {MIN_CHECKPOINTS} steps of a run."
        )
    if options.min_order is not None and all(each.criteria.order is None for each in verdicts):
        raise UserError("--min-order needs two models that are not seeds of one another, scored at the same steps.")
    kept = {each.score.task.name: each for each in reversed(verdicts) if not each.failures}  # its first metric to pass
    files = {
        "report.md": _render(board, models, verdicts, kept, options),
        "criteria.jsonl": "".join(f"{json.dumps(_to_row(each, kept), ensure_ascii=False)}\n" for each in verdicts),
    }
    if kept:  # a suite without tasks is none
        files["suite.toml"] = _format_suite([kept[name].score for name in sorted(kept)], out.output)
    job = StageJob(out.script, settings_of(options), [{"fingerprint": digest(files["criteria.jsonl"])}], inputs)

    def work(folder: OutputDir) -> dict[str, Any]:
        for name, content in files.items():
            folder.write_text(name, content)
        if not kept:
            log.warning("No task passes, so there is no suite.toml. report.md says why.")
        return {"kind": "report", "counts": {"tasks": len(board.tasks), "kept": len(kept)}}

    run_replacing(job, out, work)


def _group_runs(board: Leaderboard, seeds: list[list[str]] | None) -> list[list[Run]]:
    """Return each model's runs, one for each seed."""
    runs = {label: series for label, series in board.series.items() if len(series) >= MIN_CHECKPOINTS}
    if not runs:
        raise UserError(f"No run has scores at {MIN_CHECKPOINTS} steps. Give evals/run.py a folder of checkpoints.")
    labels = {name: label for label, series in runs.items() for name in (series[0].name, label)}
    groups: dict[str, object] = {label: label if seeds else _SEED.sub("", label) for label in runs}
    for number, names in enumerate(seeds or ()):
        for name in map(os.path.normpath, names):
            if name not in labels:
                hint = suggest(name, runs) or f"There are: {format_list([*runs])}."
                raise UserError(f"--seeds {name}: no such run with {MIN_CHECKPOINTS} checkpoints. {hint}")
            groups[labels[name]] = number
    models = defaultdict(list)
    for label, group in groups.items():
        models[group].append(runs[label])
    return list(models.values())


def _judge_task(task: TaskMetric, models: list[list[Run]], options: SelectionOptions) -> Iterator[TaskVerdict]:
    cells = [row.cells[task.name] for seeds in models for run in seeds for row in run if task.name in row.cells]
    for metric in dict.fromkeys(options.metrics or (task.metric, *_METRICS)):
        curves = [[curve for run in seeds if (curve := _read_curve(run, task.name, metric))] for seeds in models]
        if not (curves := list(filter(None, curves))):
            continue
        last = next(cell for cell in reversed(cells) if metric in cell.summary["metrics"])
        if metric != task.metric:
            # A suite's chance may be the commonest label's share, which these reach without reading the question.
            listed = task.chance if {task.metric, metric} <= {*_METRICS} else None
            other = choose_metric(task.name, last.summary, SuiteEntry(metric=metric, chance=listed))
            last = replace(last, task=replace(other, language=task.language, origin=task.origin))
        chance = last.task.chance
        # A few items that all went one way have no error of their own, and a guesser would have one.
        guessers = math.sqrt(chance * (1 - chance) / last.summary["items"]) if chance and metric != ANSWER_PROB else 0
        criteria = measure(curves, chance, last.task.higher_is_better, max(last.stderr or 0, guessers))
        yield TaskVerdict(last, criteria, criteria.list_failures(options))


def _read_curve(run: Run, task: str, metric: str) -> Curve | None:
    metrics = {row.step or 0: row.cells[task].summary["metrics"] for row in run if task in row.cells}
    curve = {step: value for step, own in metrics.items() if (value := own.get(metric, {}).get("value")) is not None}
    return curve if len(curve) >= MIN_CHECKPOINTS else None


def _to_row(verdict: TaskVerdict, kept: dict[str, TaskVerdict]) -> dict[str, Any]:
    task = verdict.score.task
    row = {"task": task.name, "metric": task.metric, "chance": task.chance} | asdict(verdict.criteria)
    return row | {"fails": verdict.failures, "kept": kept.get(task.name) is verdict, "format_version": FORMAT_VERSION}


def _format_suite(scores: list[TaskScore], folder: Path) -> str:
    """JSON's strings and numbers are TOML's."""
    lines = ["[benchmarks]"]
    for score in scores:
        task, file = score.task, score.result.get("file") and score.store.root.resolve() / score.result["file"]
        name = os.path.relpath(file, folder.resolve()) if file and task.name == score.result["benchmark"] else task.name
        keys = {"metric": task.metric, "chance": task.chance, "shots": score.result["settings"].get("num_fewshot")}
        keys |= {"language": task.language, "origin": task.origin}
        if "probe" in score.result:  # the same file may also be listed as text
            name, keys["probe"] = os.path.join(".", name), True
        listed = ", ".join(f"{key} = {json.dumps(value)}" for key, value in keys.items() if value is not None)
        lines.append(f"{json.dumps(name, ensure_ascii=False)} = {{ {listed} }}")
    return "\n".join(lines) + "\n"


def _format_ratio(ratio: float) -> str:
    return f"{ratio:.1f}" if abs(ratio) < 1e6 else "∞" if ratio > 0 else "-∞"  # a constant has no noise


def _render(
    board: Leaderboard,
    models: list[list[Run]],
    verdicts: list[TaskVerdict],
    kept: dict[str, TaskVerdict],
    options: SelectionOptions,
) -> str:
    rows = []
    for each in verdicts:
        task, found = each.score.task, each.criteria
        verdict = ", ".join(each.failures) or ("kept" if kept[task.name] is each else "passes")
        noise = f"{found.noise:.2g}" + ("" if found.is_seed_noise else " †")
        figures = [f"{found.rise:.2f}", noise, *map(_format_ratio, (found.snr, found.distance))]
        rows.append([task.name, task.metric, *figures, "" if found.order is None else f"{found.order:.2f}", verdict])
    names = "; ".join(", ".join(run[0].label for run in seeds) for seeds in models)
    order = "" if options.min_order is None else f", and an order of {options.min_order:g}"
    parts = [
        f"# {len(kept)} of {len(board.tasks)} tasks give a signal",
        f"From {len(models)} model(s), each with its seeds: {escape_markdown(names)}.",
        format_markdown_table(["Task", "Metric", "Rise", "Noise", "SNR", "Distance", "Order", "Verdict"], rows),
        f"A task needs a rise of {options.min_rise:g} that is more than luck, a signal-to-noise ratio of "
        f"{options.min_snr:g}, and a distance from chance of {options.min_distance:g} standard errors{order}.",
    ]
    if not all(each.criteria.is_seed_noise for each in verdicts):
        parts.append("† The scatter of a run around its trend, for want of seeds. Seeds usually differ by more.")
    if unjudged := sorted({task.name for task in board.tasks} - {each.score.task.name for each in verdicts}):
        parts.append(f"Not judged, for want of scores: {escape_markdown(format_list(unjudged, 100))}.")
    used = [row for seeds in models for run in seeds for row in run]
    if unlike := list_mismatched_settings(board.tasks, used):
        parts.append(f"**Some scores were made under different settings**: {escape_markdown(format_list(unlike, 20))}.")
    return "\n\n".join(parts) + "\n"
