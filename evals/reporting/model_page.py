"""One page for a model: its gain in the new language beside its loss in the old ones, and the items behind both."""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from llm_foundry.evals.reporting.comparison import (
    ModelComparison,
    ScoreDifference,
    average,
    list_mismatched_settings,
    pair_items,
)
from llm_foundry.evals.reporting.leaderboard import Leaderboard, TaskMetric
from llm_foundry.evals.reporting.markdown import INTERVALS, format_difference, format_value
from llm_foundry.shared.utils.errors import UserError, suggest
from llm_foundry.shared.utils.formatting import escape_markdown, format_list, format_markdown_table
from llm_foundry.shared.utils.languages import find_language_tag

_SHOWN_ITEMS, _SHOWN_CHARS = 5, 200  # for each task and direction
_UNKNOWN = "unknown"

Item = dict[str, Any]


@dataclass(frozen=True)
class LanguageChange:
    """How a model differs from its baseline on one language's tasks."""

    language: str
    is_new: bool
    tasks: list[ScoreDifference]
    means: list[ScoreDifference]

    @property
    def title(self) -> str:
        return self.language + " (new)" * self.is_new


def find_new_tasks(board: Leaderboard, words: list[str]) -> set[str]:
    """Return the names of the tasks that --new stands for. Each word is a task or a language."""
    found = set()
    for word in words:
        own = {task.name for task in board.tasks if task.name == word}
        # As in --language, one that only the harness knows may lack its script.
        code = tag.code if (tag := find_language_tag(word)) else f"{word.lower()}_"
        own = own or {task.name for task in board.tasks if (task.language or "").startswith(code)}
        if not own:
            known = sorted({name for task in board.tasks for name in (task.name, task.language) if name})
            hint = suggest(word, known) or f"There are: {format_list(known, 10)}."
            raise UserError(f"--new {word}: the scores have no such language or task. {hint}")
        found |= own
    return found


def split_by_language(comparison: ModelComparison, new: set[str]) -> list[LanguageChange]:
    """Group a comparison's tasks, the new language's first."""
    groups = defaultdict(list)
    for each in sorted([*comparison.differences, *comparison.answer_bits], key=lambda each: each.task.name):
        if not each.is_mean:
            groups[each.task.name not in new, each.task.language or _UNKNOWN].append(each)
    return [
        LanguageChange(language, not is_old, own, list(filter(None, (average(own), average(own, bits=True)))))
        for (is_old, language), own in sorted(groups.items())
    ]


def list_differing_items(comparison: ModelComparison) -> Iterator[dict[str, Any]]:
    """Yield each item that one model gets right and the other wrong, or else scores otherwise, with both answers."""
    for task in (each.task for each in comparison.differences if not each.is_mean):
        old, new = pair_items(*(each.cells[task.name].items() for each in (comparison.baseline, comparison.other)))
        for before, after in zip(old, new, strict=True):
            scores = [_score_item(task, item) for item in (before, after)]
            if scores[0] is not None and scores[1] is not None and scores[0] != scores[1]:
                about = {"task": task.name, "member": after["task"], "id": after["id"], "metric": task.metric}
                about["change"] = "better" if (scores[1] > scores[0]) == task.higher_is_better else "worse"
                item = before | after  # one of the first release has fewer fields
                about |= {"question": item.get("question"), "right": _get_right(item)}
                answers = {"baseline_answer": _get_answer(task, before), "answer": _get_answer(task, after)}
                yield about | answers | {"baseline_score": scores[0], "score": scores[1]}


def _score_item(task: TaskMetric, item: Item) -> float | None:
    value = item["values"].get(task.metric)
    if isinstance(value, int | float):  # of a perplexity, the log-likelihood
        return -float(value) if "perplexity" in task.metric else float(value)
    if not isinstance(value, list) or len(value) != 2:
        return None
    if task.metric.startswith("chrf"):
        from sacrebleu import sentence_chrf

        return float(sentence_chrf(value[1], [value[0]]).score)
    if task.is_bits or "perplexity" in task.metric:
        return -value[0] / value[1] / math.log(2) if value[1] else None
    return float(value[0] == value[1]) if task.metric.startswith(("f1", "mcc")) else None


def _get_right(item: Item) -> str:
    return " / ".join(item["choice_texts"][n] for n in item["right"]) if "right" in item else str(item["target"])


def _get_answer(task: TaskMetric, item: Item) -> str | None:
    """Return the reply, or the choice that the task's metric takes for the model's."""
    if "picks" in item:
        return str(item["choice_texts"][item["picks"].get(task.metric, item["picks"]["acc"])])
    reply = item["replies"][0][0]
    return reply if isinstance(reply, str) else None


def render_model_page(
    board: Leaderboard, comparison: ModelComparison, changes: list[LanguageChange], items: list[Item], name: str
) -> str:
    """`name` is that of the page's files, without their endings."""
    baseline, other = comparison.baseline, comparison.other
    parts = [f"# {escape_markdown(other)} against {escape_markdown(baseline)}"]
    if unlike := list_mismatched_settings(board.tasks, [baseline, other]):
        parts.append(f"**The two were scored with different settings**: {escape_markdown(format_list(unlike, 10))}.")
    if missing := sorted(baseline.cells.keys() ^ other.cells.keys()):
        parts.append(f"Left out, since only one of them has a score: {escape_markdown(format_list(missing, 10))}.")
    head = ["Baseline", "Model", "Difference", "95% interval", "Verdict"]
    means = [[change.title, mean.task.name, *_format_change(mean)] for change in changes for mean in change.means]
    if means:
        parts.append(format_markdown_table(["Language", "Mean", *head], means))
        parts.append(
            "The score goes from 0 for a guesser to 100. Bits per byte are those of texts and of right answers: fewer "
            "are better, and they move while the score is still at chance."
        )
    if any(mean.interval for change in changes for mean in change.means):
        parts.append(f"![The change in each language]({name}-languages.png)")
    for change in changes:
        rows = [
            [each.task.name, each.task.origin or "", each.task.metric, *_format_change(each)] for each in change.tasks
        ]
        parts += [
            f"## {escape_markdown(change.title)}",
            format_markdown_table(["Task", "Origin", "Metric", *head], rows),
        ]
    return "\n\n".join([*parts, INTERVALS, *_render_items(items, f"{name}.jsonl")]) + "\n"


def _format_change(difference: ScoreDifference) -> list[str]:
    before, after = (format_value(difference.task, difference.before + change) for change in (0, difference.value))
    return [before, after, *format_difference(difference)]


def _render_items(items: list[Item], file: str) -> Iterator[str]:
    yield "## Items on which they differ"
    yield f"These changed most, up to {_SHOWN_ITEMS} each way for a task. All {len(items):,} are in [{file}]({file})."
    by_task: dict[str, dict[str, list[Item]]] = defaultdict(lambda: {"better": [], "worse": []})
    for item in sorted(items, key=lambda item: -abs(item["score"] - item["baseline_score"])):
        by_task[item["task"]][item["change"]].append(item)
    for task, ways in sorted(by_task.items()):
        yield f"### {escape_markdown(task)}: {len(ways['better']):,} better, {len(ways['worse']):,} worse"
        rows = [
            [each["id"], each["change"], *map(_shorten, (each["question"], each["right"]))]
            + [_format_answer(each[f"{side}answer"], each[f"{side}score"]) for side in ("baseline_", "")]
            for own in ways.values()
            for each in own[:_SHOWN_ITEMS]
        ]
        yield format_markdown_table(["Item", "Change", "Question", "Right", "Baseline", "Model"], rows)


def _format_answer(answer: str | None, score: float) -> str:
    return f"{score:.4g}" if answer is None else _shorten(answer) + f" ({score:.3g})" * (score not in (0, 1))


def _shorten(text: str | None) -> str:
    return f"{text[: _SHOWN_CHARS // 2]} … {text[-_SHOWN_CHARS // 2 :]}" if text and text[_SHOWN_CHARS:] else text or ""
