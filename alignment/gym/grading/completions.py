"""The stage that scores completions which are already written.

It also reads a separate `reasoning`, and rejects rows without a completion.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

from llm_foundry.alignment.gym import listed
from llm_foundry.alignment.gym.grading.report import ScoreCounts, get_reward_settings, print_report, write_report
from llm_foundry.alignment.gym.scoring import FORMAT_VERSION, check_row, score
from llm_foundry.alignment.gym.stored import get_rule_settings
from llm_foundry.alignment.gym.tasks import BANK_TASK
from llm_foundry.shared.answers.math_verify_process import require_math_verify
from llm_foundry.shared.chats.reasoning import THINK_CLOSE, join_reasoning
from llm_foundry.shared.flags import InputOptions, OutputOptions, TaskOptions
from llm_foundry.shared.inputs.records import Record, get_field, read_records, to_number
from llm_foundry.shared.record_stage import RecordPlan, UnitOutput, map_records, plan_records
from llm_foundry.shared.stages.output_dir import OutputDir
from llm_foundry.shared.utils.errors import UserError

_ROW_FIELDS = ("task", "language", "difficulty", "prompt", "verifier", listed.IDS, listed.KWARGS)


def to_gym_row(record: Record) -> dict[str, Any]:
    """Return the fields that scoring reads, in whatever letter case a table has them. Raises `UserError`."""
    row = {"id": record.id} | {name: get_field(record.fields or {}, name) for name in _ROW_FIELDS}
    if (level := to_number(row["difficulty"])) is not None and level.is_integer():  # a spreadsheet may have 1.0
        row["difficulty"] = int(level)
    if length := to_number(get_field(record.fields or {}, "haystack_tokens")):
        row["haystack_tokens"] = int(length)
    check_row(row)
    if listed.is_listed(row):
        row |= {"task": listed.name_family(row), "language": row["language"] or listed.LANGUAGE}
    return row


def score_record(record: Record, completion: str, scores: ScoreCounts, /, **more: Any) -> Record:
    """Return the record with its score, and count that."""
    row, fields = to_gym_row(record), dict(record.fields or {})
    result = score(row, completion)
    scores.add(row, result)
    metadata = fields.pop("metadata") if isinstance(fields.get("metadata"), dict) else {}
    fields |= more | {"reward": result.reward, "outcome": result.outcome, "detail": result.detail}
    return Record(record.id, "", metadata, fields)


def score_completions(reading: InputOptions, out: OutputOptions, tasks: TaskOptions, key: str) -> None:
    def finish(folder: OutputDir, counts: dict[str, Any]) -> None:
        if not counts["written"]:
            raise UserError(f"No row has text in '{key}'. Name the field with --completion-key.")
        write_report(folder, counts)

    settings = {"completion_key": key, "row_version": FORMAT_VERSION} | get_reward_settings(out.output)
    settings |= get_rule_settings(out.output, partial(has_same_score, key=key))
    plan = plan_records(out.script, settings, reading, out)
    _check_library(plan)
    map_records(plan, _Scorer(key), out, tasks, finish=finish, batched=True, kind="records")
    print_report(out.output)


def has_same_score(fields: dict[str, Any], key: str = "completion") -> bool:
    """Tell whether a stored row would get its reward again."""
    try:
        row = to_gym_row(Record(str(fields.get("id")), "", {}, fields))
    except UserError:
        return False
    return score(row, _get_completion(fields, key) or "").reward == fields.get("reward")


def _check_library(plan: RecordPlan) -> None:
    """Refuse, before any job is queued, rows that need Math-Verify where it is missing."""
    try:
        require_math_verify()
    except UserError:
        for record in (record for unit in plan.units for record in read_records(unit, plan.reading, None)):
            if get_field(record.fields or {}, "task") == BANK_TASK:
                raise


@dataclass(frozen=True)
class _Scorer:
    key: str

    def __call__(self, records: Iterator[Record], output: UnitOutput) -> dict[str, Any]:
        scores = ScoreCounts()
        for record in records:
            if (completion := _get_completion(record.fields or {}, self.key)) is None:
                output.reject(record, "no_completion")
            else:
                output.write(score_record(record, completion, scores))
        return dict(scores.counts)


def _get_completion(fields: dict[str, Any], key: str) -> str | None:
    completion = _extract_text(get_field(fields, key))
    reasoning = get_field(fields, "reasoning")  # which synthetic/generate.py keeps apart
    if completion is not None and isinstance(reasoning, str) and THINK_CLOSE not in completion:
        return join_reasoning(reasoning, completion)
    return completion


def _extract_text(completion: Any) -> str | None:
    """Take text, a bare number, or turns as TRL logs them, of which the last counts."""
    if isinstance(completion, list) and completion and isinstance(completion[-1], dict):
        completion = completion[-1].get("content")
    return str(completion) if type(completion) in (str, int, float) else None
