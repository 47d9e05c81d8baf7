"""A benchmark's items and their texts, from files, a Hub data set or a task of lm-evaluation-harness."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from llm_foundry.shared.flags import InputOptions
from llm_foundry.shared.inputs.discovery import discover_inputs
from llm_foundry.shared.inputs.records import read_records
from llm_foundry.shared.inputs.remote import is_hub_dataset
from llm_foundry.shared.inputs.rows import normalize_key
from llm_foundry.shared.inputs.units import Unit, plan_units
from llm_foundry.shared.utils.errors import UserError, first_line, suggest
from llm_foundry.shared.utils.install import install_command
from llm_foundry.shared.utils.lm_eval_compat import patch_task_loading
from llm_foundry.shared.utils.logs import redact

_METADATA_KEY = re.compile(r"(.*_)?(ids?|idx|url|source|licen[cs]e|subject|category|title|role|metadata)")
_HEADINGS = ("text", "question", "instruction", "prompt")


@dataclass(frozen=True)
class AgainstOptions:
    """The benchmarks to look for, and which of their fields."""

    against: list[str]
    against_keys: list[str] | None = None
    against_subset: str | None = None
    against_split: str = "test"
    include_path: Path | None = None


def iter_texts(value: Any, alone: bool = True, named: bool = False) -> Iterator[tuple[str, bool]]:
    """Yield each text in a row, and whether it stands alone or is one of a list of options.

    With `named`, the user chose the row's fields, and none is skipped.
    """
    if isinstance(value, str):
        yield value, alone
    elif isinstance(value, dict):
        for key, item in value.items():
            if named or not _METADATA_KEY.fullmatch(normalize_key(str(key))):
                is_option = re.fullmatch(r"(option|choice|ending|sol|mc_answer)_?\w|[a-e]", normalize_key(str(key)))
                yield from iter_texts(item, key == "content" or (alone and not is_option))
    elif isinstance(value, list):
        for item in value:
            yield from iter_texts(item, alone=False)


def read_items(spec: str, options: AgainstOptions, download_only: bool) -> Iterator[tuple[str, str, dict[str, Any]]]:
    """Yield each item's benchmark, id and fields."""
    keys = set(map(normalize_key, options.against_keys or ()))
    is_task = re.fullmatch(r"[\w-]+", spec) and not Path(spec).exists()
    for name, item, row in _read_tasks(spec, options) if is_task else _read_files(spec, options, download_only):
        yield name, item, {key: value for key, value in row.items() if not keys or normalize_key(key) in keys}


def _read_files(spec: str, options: AgainstOptions, download_only: bool) -> Iterator[tuple[str, str, dict[str, Any]]]:
    reading = InputOptions([spec], split_text="line", max_malformed=0, expects="rows", download_only=download_only)
    if is_hub_dataset(spec):
        reading = replace(reading, subset=options.against_subset, split=options.against_split)
    headings = options.against_keys[:1] if options.against_keys else _HEADINGS
    reading = replace(reading, text_key=headings[0])
    name = redact(spec if is_hub_dataset(spec) else Path(spec.split("?")[0]).name)
    try:
        for unit in plan_units(discover_inputs(reading), reading):
            records = read_records(unit, _find_header(unit, reading, headings), None)
            yield from ((name, record.id, record.fields or {}) for record in records)
    except UserError as error:  # a table's header is found by the name of a column
        message = re.sub(r"for another encoding, use --encoding[^)]*", "save the file as UTF-8", str(error))
        raise UserError(message.replace("--text-key", "--against-keys")) from None


def _find_header(unit: Unit, reading: InputOptions, headings: Sequence[str]) -> InputOptions:
    """Return the options that read a table, whose header has one of `headings`."""
    for heading in headings if unit.parts[0].source.format == "csv" else ():
        with suppress(UserError):  # which reading it for good reports
            next(read_records(unit, named := replace(reading, text_key=heading), None), None)
            return named
    return reading


def _read_tasks(name: str, options: AgainstOptions) -> Iterator[tuple[str, str, dict[str, Any]]]:
    try:
        from lm_eval.tasks import TaskManager
    except ModuleNotFoundError:
        raise UserError(f"--against {name} is no file. For lm-eval's tasks, run: {install_command('evals')}") from None
    with patch_task_loading():
        manager = TaskManager(include_path=options.include_path and str(options.include_path))
    if name not in manager.all_tasks:
        hint = suggest(name, manager.all_tasks)
        raise UserError(f"--against {name} is no file, nor a task of lm-eval. {hint}".strip())
    try:
        with patch_task_loading():
            tasks = manager.load([name])["tasks"]
    except Exception as error:  # a task loads its data with code of its own
        raise UserError(f"The task {name} cannot be loaded: {first_line(error)}.") from None
    for task_name, task in sorted(tasks.items()):
        yield from ((task_name, str(number), dict(row)) for number, row in enumerate(task.eval_docs))
