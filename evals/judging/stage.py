"""judge.py's stage: match replies and labels to the prompts, ask the judge, and write the summary."""

import json
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from llm_foundry.evals.judging import statistics
from llm_foundry.evals.judging.prompts import PromptReader
from llm_foundry.evals.judging.replies import ModelReplies, read_labels, read_replies, round_score
from llm_foundry.evals.judging.summary import SUMMARY, SUMMARY_VERSION, list_figures, list_warnings, read_summary
from llm_foundry.evals.judging.verdicts import PLACEHOLDERS, read_judge_prompt
from llm_foundry.evals.judging.workflow import JudgeWorkflow
from llm_foundry.shared.generation.flags import WorkflowOptions
from llm_foundry.shared.generation.stage import download_for_workflow, run_workflow
from llm_foundry.shared.generation.templates import PromptColumns
from llm_foundry.shared.inputs.conversations import SIDES
from llm_foundry.shared.inputs.records import read_records
from llm_foundry.shared.record_stage import plan_records
from llm_foundry.shared.stages.manifest import find_manifest
from llm_foundry.shared.stages.output_dir import OutputDir
from llm_foundry.shared.utils.errors import UserError
from llm_foundry.shared.utils.files import digest
from llm_foundry.shared.utils.formatting import format_table, strip_controls
from llm_foundry.shared.utils.logs import log


@dataclass(frozen=True)
class JudgeOptions:
    """The flags of judge.py beside those of every workflow."""

    replies: list[Path] | None = None
    labels: Path | None = None
    judge_prompt: Path | None = None
    allow_sampled: bool = False


def judge(options: JudgeOptions, run: WorkflowOptions) -> None:
    template = read_judge_prompt(options.judge_prompt)
    if run.reading.download_only:
        download_for_workflow(run)
        return
    sides = [read_replies(path, run.reading) for path in options.replies or []]
    if (sampled := [side.path for side in sides if side.is_sampled]) and not options.allow_sampled:
        raise UserError(
            f"The replies in {sampled[0]} were sampled, so the result would depend on their seed. Make them with "
            "synthetic/generate.py --temperature 0 --repetition-penalty 1, or give --allow-sampled."
        )
    if run.reading.text_key == "text":  # a table's header is found by this column
        used = next((stage["settings"]["text_key"] for side in sides for stage in side.stages), "text")
        run = replace(run, reading=replace(run.reading, text_key=used if sides else "prompt"))
    labels, label_files = read_labels(options.labels, run.reading) if options.labels else ({}, [])
    ids = _read_ids(run) if sides else set()
    if labels and ids.isdisjoint(labels):
        raise UserError(f"No id in {options.labels}, such as '{next(iter(labels))}', is that of a prompt.")
    if unknown := labels.keys() - ids:
        log.warning(f"{len(unknown):,} ids in {options.labels} are those of no prompt, such as '{min(unknown)}'.")

    columns = PromptColumns.of([template], [], replace(run.reading, text_key="text"), None)
    columns = replace(columns, names=[name for name in columns.names if name not in PLACEHOLDERS])
    workflow = JudgeWorkflow(template, columns, PromptReader.of(sides, run.reading), sides, labels)
    settings = {"judge_prompt": template, "prompt": workflow.prompts.get_settings()}
    hashes = {"replies": [side.hash() for side in sides], "labels": digest(labels) if labels else None}
    also_reads = [found for side in sides for found in side.inputs] + label_files
    summarize = partial(_write_summary, run.server.model, _describe_sides(sides, ids), bool(labels) or not sides)
    run_workflow(workflow, settings | hashes, run, also_reads, summarize, labels="model-labelled")
    if find_manifest(run.out.output):
        summary = read_summary(run.out.output)
        print(format_table([(strip_controls(label), value) for label, value in list_figures(summary)]))
        for warning in list_warnings(summary):
            log.warning(warning)


def _read_ids(run: WorkflowOptions) -> set[str]:
    units = plan_records(run.out.script, {}, run.reading, run.out).units
    ids = Counter(record.id for unit in units for record in read_records(unit, run.reading, None))
    if repeated := [key for key, count in ids.items() if count > 1]:
        raise UserError(f"Several prompts have the id '{repeated[0]}', so their replies cannot be told apart.")
    return set(ids)


def _describe_sides(sides: list[ModelReplies], ids: set[str]) -> list[dict[str, Any]]:
    if not sides:
        return [{"name": name, "sampling": [], "sampled": False, "without_prompt": 0} for name in SIDES]
    names = [side.path.name for side in sides]
    if names[0] == names[1]:
        names = [str(side.path) for side in sides]
    return [
        {
            "name": name,
            "sampling": side.sampling,
            "sampled": side.is_sampled,
            "without_prompt": len(side.by_id.keys() - ids),
        }
        for name, side in zip(names, sides, strict=True)
    ]


def _write_summary(
    model: str,
    sides: list[dict[str, Any]],
    has_labels: bool,
    folder: OutputDir,
    counts: dict[str, Any],
    rows: Iterator[dict[str, Any]],
) -> None:
    judged, forfeited, forfeits = [], [], (Counter[str](), Counter[str]())
    for row in rows:
        if row["verdicts"]:
            judged.append([*(each["score"] for each in row["verdicts"]), *map(len, row["replies"]), row["label"]])
        else:
            forfeited.append(row["score"])
        for of_side, reason in zip(forfeits, row["forfeits"], strict=True):
            of_side.update([reason] if reason else [])
    table = np.array(judged, float).reshape(-1, 5)  # a missing label becomes NaN
    by_order, lengths, labels = table[:, :2], table[:, 2:4], table[:, 4]
    scores = np.concatenate([by_order.mean(1), forfeited])
    win_rate, interval = statistics.estimate_rate(scores)
    prompts, is_labelled = counts["read"], ~np.isnan(labels)
    decisions = np.array([round_score(score) for score in by_order[is_labelled].mean(1)])
    summary = {
        "format_version": SUMMARY_VERSION,
        "win_rate": win_rate,
        "interval": interval,
        "bounds": [scores.sum() / prompts, (scores.sum() + prompts - len(scores)) / prompts],
        "prompts": prompts,
        "wins": int(np.sum(scores > 0.5)),
        "ties": int(np.sum(scores == 0.5)),
        "losses": int(np.sum(scores < 0.5)),
        "left_out": counts["rejected"],
        "judge": model,
        "verdicts": counts.get("verdicts", 0),
        "unreadable_verdicts": counts.get("unreadable_verdicts", 0),
        "replies": [side | {"forfeits": dict(of_side)} for side, of_side in zip(sides, forfeits, strict=True)],
        "position": statistics.measure_position(by_order),
        "length": statistics.measure_length(by_order.mean(1), lengths, np.array(forfeited)),
        "agreement": statistics.measure_agreement(labels[is_labelled], decisions) if has_labels else None,
    }
    folder.write_text(SUMMARY, json.dumps(summary, indent=2, allow_nan=False) + "\n")
