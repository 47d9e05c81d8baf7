"""What each step of an adaptation saved, gained and forgot: one table, with a row for each model.

It is stored as adaptation.json, from which evals' report, the run's page and the model card all show it.

In version 1, `steps[].figures[KEY]` has a `value`, its `change` against the first model, a paired `interval` and a
`verdict`. `steps[].tasks` has the same for each benchmark. A change is a difference unless this says otherwise:
new_tokens                             tokens of the new language's texts; the change is the share saved
new_bits_per_byte, old_bits_per_byte   the mean over files of text; a change of 0.02 is 2% more bits
new_ended, old_ended                   the share of greedy replies to the user's prompts that end
new_score, old_score                   the mean of other benchmarks, from 0 at chance to 1
task_NAME                              a benchmark without a chance level, such as chrF

The table also says if a tokenizer drops characters that another keeps.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import zip_longest
from pathlib import Path
from typing import Any

import numpy as np

from llm_foundry.evals.benchmarks.kinds import ENDED
from llm_foundry.evals.reporting.comparison import (
    MEAN_BITS,
    ScoreDifference,
    average,
    compare_scores,
    list_mismatched_settings,
    pair_items,
)
from llm_foundry.evals.reporting.leaderboard import Leaderboard, ModelRow, TaskMetric, TaskScore
from llm_foundry.evals.results.statistics import Statistic
from llm_foundry.shared.stages.versions import read_versioned
from llm_foundry.shared.utils.formatting import escape_markdown, format_list, format_markdown_table

FORMAT_VERSION, ADAPTATION = 1, "adaptation.json"
TOKENS, BITS, SHARE, OWN_UNIT = "tokens", "bits per byte", "share", "its metric's"
_SAVED = TaskMetric(TOKENS, "saved", None, higher_is_better=True)
_KINDS = {
    "bits_per_byte": ("Bits per byte", BITS),
    ENDED: ("Replies that end", SHARE),
    "score": ("Score above chance", SHARE),
}
_SHOWN_REPLIES, _SHOWN_CHARS = 4, 300


@dataclass(frozen=True)
class Figure:
    """A model's value, and its change against the original with a 95% interval."""

    value: float
    change: float
    """Of tokens, the share saved. Of bits per byte, the relative change. Otherwise the difference."""
    interval: tuple[float, float] | None
    verdict: str


@dataclass(frozen=True)
class AdaptationColumn:
    """One measure, over some tasks of the new language or of the old ones."""

    key: str
    title: str
    unit: str
    tasks: list[str]

    def format_value(self, value: float) -> str:
        return format(value, {TOKENS: ",.0f", BITS: ".3f", SHARE: ".1%"}.get(self.unit, ".4g"))

    def format_change(self, change: float) -> str:
        if self.unit == SHARE:  # in percentage points
            return f"{100 * change:+.1f}"
        return format(change, {TOKENS: ".1%", BITS: "+.1%"}.get(self.unit, "+.3g"))

    def format(self, figure: Figure | None, is_original: bool) -> tuple[str, str]:
        """Return the value, and the change with its interval."""
        if figure is None or is_original:
            return self.format_value(figure.value) if figure else "", ""
        change = self.format_change(figure.change) + " saved" * (self.unit == TOKENS)
        interval = " to ".join(map(self.format_change, figure.interval or ()))
        return self.format_value(figure.value), change + f" ({interval})" * bool(interval)


@dataclass(frozen=True)
class AdaptationStep:
    """One model's figures, by column and by task."""

    model: str
    weights: str
    figures: dict[str, Figure]
    tasks: dict[str, Figure]


@dataclass(frozen=True)
class Adaptation:
    """The table, whose first step is the original, and a few prompts with each model's reply."""

    columns: list[AdaptationColumn]
    steps: list[AdaptationStep]
    replies: list[dict[str, Any]]
    notes: list[str]
    languages: list[str]
    """Of the new language's tasks."""

    @classmethod
    def read(cls, folder: Path) -> "Adaptation":
        stored = read_versioned(folder / ADAPTATION, FORMAT_VERSION)

        def read_step(step: dict[str, Any]) -> AdaptationStep:
            figures, tasks = ({key: Figure(**own) for key, own in step[part].items()} for part in ("figures", "tasks"))
            return AdaptationStep(step["model"], step["weights"], figures, tasks)

        columns = [AdaptationColumn(**column) for column in stored["columns"]]
        steps = list(map(read_step, stored["steps"]))
        return cls(columns, steps, stored["replies"], stored["notes"], stored["languages"])

    @property
    def caption(self) -> str:
        tasks = "; ".join(f"{column.title}: {format_list(column.tasks)}" for column in self.columns)
        return f"Changes are against {self.steps[0].model}, with paired 95% intervals. {tasks}."

    def format_cells(self, step: AdaptationStep) -> list[tuple[str, str]]:
        return [column.format(step.figures.get(column.key), step is self.steps[0]) for column in self.columns]

    def render_table(self) -> list[str]:
        """Return paragraphs of Markdown."""
        rows = (
            [each.model, *(", ".join(filter(None, cell)) for cell in self.format_cells(each))] for each in self.steps
        )
        table = format_markdown_table(["Step", *(column.title for column in self.columns)], rows)
        return [table, *map(escape_markdown, [self.caption, *self.notes])]

    def render_replies(self) -> list[str]:
        def show(reply: dict[str, Any]) -> str:
            return str(reply["text"] + " (did not end)" * (not reply["ended"]))

        rows = [[each["prompt"], *map(show, each["replies"])] for each in self.replies]
        if not rows:
            return []
        return [format_markdown_table(["Prompt", *(reply["model"] for reply in self.replies[0]["replies"])], rows)]


def build_adaptation(board: Leaderboard, models: list[ModelRow], new: set[str]) -> Adaptation:
    """Compare `models` with the first of them. Every task that is not in `new` counts as an old language's."""
    cells = [{name: _prefer_ended(cell) for name, cell in model.cells.items()} for model in models]
    columns, steps = _choose_columns(cells[0], new), []
    notes = list(_list_caveats(board, models))
    for model, own in zip(models, cells, strict=True):
        differences = {name: compare_scores(cell, own[name]) for name, cell in cells[0].items() if name in own}
        notes += [f"{model} on {name}: {each.note}." for name, each in differences.items() if each.note]
        figures = {}
        for column in (column for column in columns if differences.keys() >= set(column.tasks)):
            if column.unit == TOKENS:
                figures[column.key] = _count_tokens([(cells[0][name], own[name]) for name in column.tasks])
            else:
                parts = [differences[name] for name in column.tasks]
                figures[column.key] = _to_figure(average(parts, bits=column.unit == BITS) or parts[0])
        weights = next((cell.result.get("weights", "") for cell in own.values()), "")
        tasks = {name: _to_figure(each) for name, each in differences.items()}
        steps.append(AdaptationStep(str(model), weights, {key: it for key, it in figures.items() if it}, tasks))
    replies = _choose_replies({step.model: own for step, own in zip(steps, cells, strict=True)})
    languages = sorted({task.language for task in board.tasks if task.name in new and task.language})
    return Adaptation(columns, steps, replies, notes, languages)


def _prefer_ended(cell: TaskScore) -> TaskScore:
    return replace(cell, task=replace(cell.task, metric=ENDED)) if ENDED in cell.summary["metrics"] else cell


def _choose_columns(cells: dict[str, TaskScore], new: set[str]) -> list[AdaptationColumn]:
    """Tasks of one kind share a column for each side. One that has no chance level cannot be averaged."""
    groups, alone = defaultdict(list), []
    for name, cell in sorted(cells.items()):
        if cell.task.is_bits or cell.task.chance is not None:
            kind = "bits_per_byte" if cell.task.is_bits else ENDED if cell.task.metric == ENDED else "score"
            groups[kind, "new" if name in new else "old"].append(name)
        else:
            alone.append(AdaptationColumn(f"task_{name}", cell.task.metric, OWN_UNIT, [name]))
    texts = [name for name in groups["bits_per_byte", "new"] if cells[name].task.metric == "bits_per_byte"]
    columns = [AdaptationColumn("new_tokens", "Tokens, new language", TOKENS, texts)]
    for kind, (title, unit) in _KINDS.items():
        for side, languages in {"new": "new language", "old": "old languages"}.items():
            columns.append(AdaptationColumn(f"{side}_{kind}", f"{title}, {languages}", unit, groups[kind, side]))
    return [column for column in [*columns, *alone] if column.tasks]


def _to_figure(difference: ScoreDifference) -> Figure:
    shown = difference.as_relative() if difference.task.is_bits or difference.task == MEAN_BITS else difference
    return Figure(difference.before + difference.value, shown.value, shown.interval, shown.verdict)


def _count_tokens(pairs: list[tuple[TaskScore, TaskScore]]) -> Figure | None:
    paired = (zip(*pair_items(first.items(), second.items()), strict=True) for first, second in pairs)
    counts = np.array([[item.get("tokens", np.nan) for item in pair] for own in paired for pair in own], float)
    if not counts.size or np.isnan(counts).any():  # earlier releases stored no counts
        return None
    saved = Statistic(counts, lambda sums: 1 - sums[..., 1] / sums[..., 0])
    differing, draws = int((counts[:, 0] != counts[:, 1]).sum()), saved.resample(0) if len(counts) > 1 else None
    difference = ScoreDifference(_SAVED, 0, saved.value(), len(counts), differing, draws)
    return Figure(int(counts[:, 1].sum()), difference.value, difference.interval, difference.verdict)


def _list_caveats(board: Leaderboard, models: list[ModelRow]) -> Iterator[str]:
    if unlike := list_mismatched_settings(board.tasks, models):
        yield f"The models were scored with different settings: {format_list(unlike, 10)}."
    for task in board.tasks:
        cells = [model.cells[task.name] for model in models if task.name in model.cells]
        lacking = [str(model) for model in models if task.name not in model.cells]
        if cells and lacking and ENDED not in cells[0].summary["metrics"]:  # not every step's model is meant to chat
            yield f"{task.name} has no score for {format_list(lacking)}."
        if task.metric != "bits_per_byte" or len({cell.result["used"].get("tokenizer") for cell in cells}) < 2:
            continue
        if not all(cell.result["settings"].get("window_bytes") for cell in cells):
            yield f"{task.name} was cut by each model's own tokens. --window-bytes gives all the same windows."
        if len({tuple(item.get("altered", False) for item in cell.items()) for cell in cells}) > 1:
            yield f"A tokenizer loses or changes characters of {task.name} that another keeps, which flatters its bits."


def _choose_replies(cells: dict[str, dict[str, TaskScore]]) -> list[dict[str, Any]]:
    """Take prompts from each file in turn, first those on which the last model that was asked no longer stops."""
    names = {name for name, cell in next(iter(cells.values())).items() if cell.task.metric == ENDED}
    asked = {model: own for model, own in cells.items() if own.keys() >= names}
    by_task = []
    for name in sorted(names):
        items = [{item["hash"]: item for item in own[name].items()} for own in asked.values()]
        rows = [[own[key] for own in items] for key in items[0] if all(key in own for own in items)]
        by_task.append(sorted(rows, key=lambda row: row[-1]["values"][ENDED] - row[0]["values"][ENDED]))
    chosen = [row for rows in zip_longest(*by_task) for row in rows if row][:_SHOWN_REPLIES]

    def describe(model: str, item: dict[str, Any]) -> dict[str, Any]:
        return {"model": model, "text": _shorten(item["replies"][0][0]), "ended": bool(item["values"][ENDED])}

    return [
        {"task": row[0]["task"], "prompt": row[0]["question"], "replies": list(map(describe, asked, row))}
        for row in chosen
    ]


def _shorten(text: str) -> str:
    return text[:_SHOWN_CHARS] + " …" * (len(text) > _SHOWN_CHARS)
