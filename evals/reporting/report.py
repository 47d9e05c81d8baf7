"""A report as a stage: report.md, its pictures, and its figures as report.json."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Any

from llm_foundry.evals.benchmarks.catalogue import read_suite_entries
from llm_foundry.evals.reporting import adaptation
from llm_foundry.evals.reporting.comparison import (
    MEAN_SCORE,
    ModelComparison,
    ScoreDifference,
    compare,
    find_mismatches,
    list_mismatched_settings,
)
from llm_foundry.evals.reporting.leaderboard import Leaderboard, ModelRow, read_leaderboard
from llm_foundry.evals.reporting.markdown import render
from llm_foundry.evals.reporting.model_page import (
    LanguageChange,
    find_new_tasks,
    list_differing_items,
    render_model_page,
    split_by_language,
)
from llm_foundry.evals.reporting.output import check_output, run_replacing
from llm_foundry.evals.reporting.plots import draw_all, draw_languages
from llm_foundry.shared.flags import OutputOptions
from llm_foundry.shared.stages.fingerprint import StageJob
from llm_foundry.shared.stages.output_dir import OutputDir
from llm_foundry.shared.utils.files import digest
from llm_foundry.shared.utils.logs import log

FORMAT_VERSION = 1


def write_report(
    inputs: list[Path], compared: list[str] | None, suite: str | None, new: list[str] | None, out: OutputOptions
) -> None:
    check_output(inputs, out, "report")
    board = read_leaderboard(inputs, read_suite_entries(suite) if suite else None)
    pairs, new_tasks = _choose_pairs(board, compared), find_new_tasks(board, new or [])
    scores = [[str(each), each.tokens, [cell.key for cell in each.cells.values()]] for each in board.models]
    shown = [scores, list(map(asdict, board.tasks)), [asdict(entry) for _, entry in board.failures]]
    settings = {"compare": [list(map(str, pair)) for pair in pairs], "new": sorted(new_tasks)}
    job = StageJob(out.script, settings, [{"fingerprint": digest(shown)}], inputs)

    def work(folder: OutputDir) -> dict[str, Any]:
        comparisons = [compare(board, *pair) for pair in pairs]
        changes = [split_by_language(comparison, new_tasks) for comparison in comparisons]
        opening = _write_adaptation(folder, board, pairs, new_tasks) if new_tasks and pairs else []
        folder.write_text("report.md", render(board, comparisons, draw_all(folder, board, comparisons), opening))
        folder.write_text("report.json", json.dumps(_to_json(board, comparisons, changes), indent=2))
        for number, (comparison, own) in enumerate(zip(comparisons, changes, strict=True), 1):
            name, items = f"comparison-{number}", list(list_differing_items(comparison))
            draw_languages(folder, f"{name}-languages.png", [(each.title, mean) for each in own for mean in each.means])
            folder.write_text(f"{name}.md", render_model_page(board, comparison, own, items, name))
            folder.write_text(f"{name}.jsonl", "".join(f"{json.dumps(item, ensure_ascii=False)}\n" for item in items))
        if unlike := list_mismatched_settings(board.tasks, board.models):
            log.warning(f"Some scores were made under different settings: {', '.join(unlike)}.")
        return {"kind": "report", "counts": {"models": len(board.models), "tasks": len(board.tasks)}}

    run_replacing(job, out, work)


def _write_adaptation(
    folder: OutputDir, board: Leaderboard, pairs: list[tuple[ModelRow, ModelRow]], new: set[str]
) -> list[str]:
    """Write the table of steps as JSON, and return it as a section of the report."""
    table = adaptation.build_adaptation(board, [pairs[0][0], *(other for _, other in pairs)], new)
    stored = {"format_version": adaptation.FORMAT_VERSION} | asdict(table)
    folder.write_text(adaptation.ADAPTATION, json.dumps(stored, indent=2, ensure_ascii=False))
    return ["## Adaptation", *table.render_table(), *table.render_replies()]


def _choose_pairs(board: Leaderboard, compared: list[str] | None) -> list[tuple[ModelRow, ModelRow]]:
    if compared is None:
        best = [model for _, model in board.ranking()[:2]]
        return [(best[1], best[0])] if len(best) == 2 else []
    baseline, *others = map(board.find, compared)
    if not others:  # every other model, and of a run its last checkpoint
        others = [series[-1] for series in board.series.values() if series[-1] is not baseline]
    return [(baseline, other) for other in others]


def _to_json(
    board: Leaderboard, comparisons: list[ModelComparison], changes: list[list[LanguageChange]]
) -> dict[str, Any]:
    def describe(rank: int | None, model: ModelRow) -> dict[str, Any]:
        mean, error = model.mean(board.ranked_tasks) or (None, None)
        scores = {
            name: {"value": cell.value, "stderr": cell.stderr, "at_chance": cell.is_at_chance()}
            for name, cell in model.cells.items()
        }
        about = {"model": model.label, "step": model.step, "tokens": model.tokens}
        bits, _ = model.mean_bits(board.ranked_tasks) or (None, None)
        return about | {"rank": rank, "mean": mean, "stderr": error, "bits_per_byte": bits, "scores": scores}

    def describe_difference(comparison: ModelComparison, each: ScoreDifference) -> dict[str, Any]:
        scale = 100 if each.task == MEAN_SCORE else 1
        about = {"baseline": str(comparison.baseline), "model": str(comparison.other), "items": each.items}
        interval = each.interval and [scale * end for end in each.interval]
        return about | {"difference": scale * each.value, "interval": interval, "verdict": each.verdict}

    return {
        "format_version": FORMAT_VERSION,
        "tasks": list(map(asdict, board.tasks)),
        "models": [describe(*ranked) for ranked in board.ranking()],
        "different_settings": [
            {"setting": each.setting, "values": list(each.values), "tasks": each.tasks}
            for each in find_mismatches(board.tasks, board.models)
        ],
        "ranked_by": [{"task": task.name, "metric": task.metric} for task in board.ranked_tasks],
        "comparisons": [
            {"task": None if each.is_mean else each.task.name} | describe_difference(comparison, each)
            for comparison in comparisons
            for each in comparison.differences
        ],
        "languages": [
            {"language": change.language, "new": change.is_new, "mean": mean.task.name}
            | describe_difference(comparison, mean)
            for comparison, own in zip(comparisons, changes, strict=True)
            for change in own
            for mean in change.means
        ],
    }
