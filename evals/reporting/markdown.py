"""The report's text."""

from collections import defaultdict
from collections.abc import Iterable, Iterator

from llm_foundry.evals.reporting.comparison import FEWEST_DIFFERING, Comparison, mismatches, settings_of
from llm_foundry.evals.reporting.leaderboard import Board, Cell, Subject, Task
from llm_foundry.evals.results.statistics import RESAMPLES
from llm_foundry.shared.utils.formatting import Markdown, escape_markdown, format_list, format_markdown_table

_COLUMNS = 6
_COUNTS = {"requests": "Requests", "prompts_cut": "Prompts cut", "truncated": "Answers truncated"}
_COUNTS |= {"empty": "Answers empty", "bad_labels": "Labels that name no choice"}
_USUAL = ("backend", "dtype", "shots", "batch_size", "max_length", "add_bos", "chat_template", "limit", "lm-eval")


def _names(values: Iterable[object], most: int = 6) -> str:
    return format_list(list(map(str, values)), most)


def _count(number: int | None) -> str:
    return "" if number is None else f"{number:,}"


def _number(task: Task | None, value: float, sign: str = "") -> str:
    """Scores that have a chance are shares, and are shown in percent."""
    if task is None or task.chance is not None:
        return f"{value * (100 if task else 1):{sign}.1f}"
    return f"{value:{sign}.4f}" if abs(value) < 100 else f"{value:{sign}.4g}"


def with_error(task: Task | None, value: float, error: float | None) -> str:
    return _number(task, value) + ("" if error is None else f" ± {_number(task, error)}")


def render(board: Board, comparisons: list[Comparison], plots: dict[str, str]) -> str:
    pictures = {name: f"![{title}]({name})" for name, title in plots.items()}
    parts = ["# Evaluation", *_ranking(board), *(pictures[name] for name in pictures if "comparison" not in name)]
    parts += _warnings(board)
    for number, comparison in enumerate(comparisons, 1):
        parts += [*_comparison(board, comparison), pictures.get(f"comparison-{number}.png", "")]
    if comparisons:
        parts.append(
            f"A task's difference is in its own units, and the mean's in normalised points. "
            f"Intervals are from {RESAMPLES:,} paired resamples of the items. A verdict needs an interval without 0, "
            f"and {FEWEST_DIFFERING} items on which the models differ. The intervals leave out the luck of a training "
            "seed, and that of picking the best of many checkpoints. Of 20 tasks without a real difference, about one "
            "will seem to have one."
        )
    return "\n\n".join(filter(None, [*parts, *_scores(board), *_settings(board)])) + "\n"


def _ranking(board: Board) -> Iterator[str]:
    tasks, rows = board.ranked_tasks, []
    for rank, subject in board.ranking():
        mean = subject.mean(tasks)
        cells = [rank or "", subject.label, _count(subject.step), _count(subject.tokens)]
        rows.append([*cells, with_error(None, *mean) if mean else "", f"{len(subject.cells)} of {len(board.tasks)}"])
    yield "## Ranking"
    yield format_markdown_table(["Rank", "Model", "Step", "Training tokens", "Mean", "Tasks scored"], rows)
    if tasks[0].chance is None:
        yield "No task has a chance level, so there is no mean. Models are ranked by their places on each task."
    else:
        yield f"The mean is that of 100 × (score − chance) / (1 − chance) over {len(tasks)} task(s), ± its error."
    if left_out := [task.name for task in board.tasks if task not in tasks]:
        yield f"Not in the ranking: {escape_markdown(_names(left_out))}."
    if len(board.merits) < len(board.subjects):
        yield "A model that lacks one of the ranked tasks has no rank, and its mean is over those that it has."


def _warnings(board: Board) -> Iterator[str]:
    if found := list(_mismatches(board.tasks, board.subjects)):
        yield from ["## Different settings", "These scores cannot be compared as they stand.", *found]
    guessed = {
        series[-1]: [name for name, cell in series[-1].cells.items() if cell.is_at_chance()]
        for series in board.series.values()
    }
    if rows := [[subject, _names(names, 100)] for subject, names in guessed.items() if names]:
        yield "## Still at chance"
        yield "These scores are not clearly above a guesser's, so they add only noise to a ranking."
        yield format_markdown_table(["Model", "Tasks"], rows)
    if lossy := _lossy(board):
        yield "## Cut prompts and answers"
        yield format_markdown_table(["Model", "Task", *_COUNTS.values()], lossy)
    failed = defaultdict(list)
    for label, entry in board.failures:
        failed[entry.error, label if entry.run is None else f"{label}:{entry.step}"].append(entry.benchmark)
    if failed:
        yield "## Not scored"
        yield format_markdown_table(
            ["Model", "Benchmarks", "Why"], ([who, _names(on), why] for (why, who), on in failed.items())
        )


def _lossy(board: Board) -> list[list[object]]:
    counts = ((each, name, cell.result["counts"]) for each in board.subjects for name, cell in each.cells.items())
    return [
        [subject, name, *(_count(own.get(key)) for key in _COUNTS)]
        for subject, name, own in counts
        if sum(own.values()) > own["requests"]
    ]


def _mismatches(tasks: list[Task], subjects: list[Subject]) -> Iterator[str]:
    rows: list[list[object]] = []
    for found in mismatches(tasks, subjects):
        values = "; ".join(f"{value} for {_names(holders, 3)}" for value, holders in found.values.items())
        rows.append([found.setting, values, _names(found.tasks)])
    if rows:
        yield format_markdown_table(["Setting", "Values", "Tasks"], rows)


def _comparison(board: Board, comparison: Comparison) -> Iterator[str]:
    baseline, other = comparison.baseline, comparison.other
    unlike = defaultdict(list)
    for found in mismatches(board.tasks, [baseline, other]):
        for name in found.tasks:
            unlike[name].append(escape_markdown(found.setting))
    rows: list[list[object]] = []
    for each in comparison.differences:
        task = each.task
        interval = " to ".join(_number(task, end, "+") for end in each.interval or ())
        settings = unlike[task.name] if task else sorted({name for names in unlike.values() for name in names})
        notes = "; ".join(
            filter(
                None, [escape_markdown(each.note), f"**different settings**: {', '.join(settings)}" * bool(settings)]
            )
        )
        name = task.name if task else Markdown("**Mean**")
        rows.append([name, _count(each.items), _number(task, each.value, "+"), interval, each.verdict, Markdown(notes)])
    yield f"## {escape_markdown(other)} against {escape_markdown(baseline)}"
    head = ["Task", "Items", "Difference", "95% interval", "Verdict", "Notes"]
    yield format_markdown_table(head, rows) if rows else "They have no task in common."


def _scores(board: Board) -> Iterator[str]:
    def shown(cell: Cell | None) -> str:
        if cell is None:
            return ""
        values = [each.cells[cell.task.name].value for each in board.subjects if cell.task.name in each.cells]
        is_best = len(set(values)) > 1 and cell.value == (max if cell.task.higher_is_better else min)(values)
        score = with_error(cell.task, cell.value, cell.stderr)
        return Markdown((f"**{score}**" if is_best else score) + " †" * cell.is_at_chance())

    yield "## Scores"
    yield "Score ± standard error, in percent where there is a chance level. The best is bold, and † is at chance."
    for start in range(0, len(board.subjects), _COLUMNS):
        subjects, rows = board.subjects[start : start + _COLUMNS], []
        for task in board.tasks:
            metric = task.metric + ("" if task.higher_is_better else " ↓")
            chance = "" if task.chance is None else _number(task, task.chance)
            rows.append([task.name, metric, chance, *(shown(each.cells.get(task.name)) for each in subjects)])
        yield format_markdown_table(["Task", "Metric", "Chance", *subjects], rows)


def _settings(board: Board) -> Iterator[str]:
    rows: list[list[object]] = []
    for label, series in board.series.items():
        used = [settings_of(cell) for subject in series for cell in subject.cells.values()]
        values = ({"none" if own[name] is None else str(own[name]) for own in used} for name in _USUAL)
        rows.append([label, *(_names(sorted(own)) for own in values)])
    yield "## Settings"
    yield format_markdown_table(["Model", *_USUAL], rows)
