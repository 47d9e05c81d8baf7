"""The report's text."""

from collections import defaultdict
from collections.abc import Iterable, Iterator

from llm_foundry.evals.reporting.comparison import (
    MEAN_BITS,
    MIN_DIFFERING,
    ModelComparison,
    ScoreDifference,
    find_mismatches,
    get_score_settings,
)
from llm_foundry.evals.reporting.leaderboard import Leaderboard, ModelRow, TaskMetric, TaskScore, are_cut_alike
from llm_foundry.evals.results.statistics import RESAMPLES
from llm_foundry.shared.utils.formatting import Markdown, escape_markdown, format_list, format_markdown_table

_COLUMNS = 6
_COUNTS = {"requests": "Requests", "prompts_cut": "Prompts cut", "truncated": "Answers truncated"}
_COUNTS |= {"empty": "Answers empty", "bad_labels": "Labels that name no choice"}
_COUNTS |= {"no_answer": "No single answer", "timeouts": "Past the limits on work", "unknown": "With unknown tokens"}
_USUAL = ("backend", "dtype", "shots", "batch_size", "max_length", "add_bos", "chat_template", "limit", "lm-eval")
INTERVALS = (
    f"A task's difference is in its own units, and the mean's in normalised points. "
    f"Intervals are from {RESAMPLES:,} paired resamples of the items. A verdict needs an interval without 0, "
    f"and {MIN_DIFFERING} items on which the models differ. The intervals leave out the luck of a training "
    "seed, and that of picking the best of many checkpoints. Of 20 tasks without a real difference, about one "
    "will seem to have one."
)


def _join(values: Iterable[object], most: int = 6) -> str:
    return format_list(list(map(str, values)), most)


def _format_count(number: int | None) -> str:
    return "" if number is None else f"{number:,}"


def format_value(task: TaskMetric | None, value: float, sign: str = "") -> str:
    """Scores that have a chance are shares, and are shown in percent."""
    if task is None or task.chance is not None:
        return f"{value * (100 if task else 1):{sign}.1f}"
    return f"{value:{sign}.4f}" if abs(value) < 100 else f"{value:{sign}.4g}"


def format_score(task: TaskMetric | None, value: float, error: float | None) -> str:
    return format_value(task, value) + ("" if error is None else f" ± {format_value(task, error)}")


def format_difference(difference: ScoreDifference) -> list[str]:
    """Return its value, its interval and its verdict."""
    interval = " to ".join(format_value(difference.task, end, "+") for end in difference.interval or ())
    return [format_value(difference.task, difference.value, "+"), interval, difference.verdict]


def render(board: Leaderboard, comparisons: list[ModelComparison], plots: dict[str, str], opening: list[str]) -> str:
    pictures = {name: f"![{title}]({name})" for name, title in plots.items()}
    curves = [pictures[name] for name in pictures if "comparison" not in name]
    parts = ["# Evaluation", *opening, *_render_ranking(board), *curves]
    parts += _render_warnings(board)
    for number, comparison in enumerate(comparisons, 1):
        parts += [*_render_comparison(board, comparison), pictures.get(f"comparison-{number}.png", "")]
        parts.append(f"[Its own page](comparison-{number}.md) has each language, and the items that differ.")
    parts += [INTERVALS] * bool(comparisons)
    return "\n\n".join(filter(None, [*parts, *_render_scores(board), *_render_settings(board)])) + "\n"


def _render_ranking(board: Leaderboard) -> Iterator[str]:
    tasks, rows = board.ranked_tasks, []
    for rank, model in board.ranking():
        mean, bits = model.mean(tasks), model.mean_bits(tasks)
        shown = format_score(None, *mean) if mean else format_score(MEAN_BITS, *bits) if bits else ""
        cells = [rank or "", model.label, _format_count(model.step), _format_count(model.tokens)]
        rows.append([*cells, shown, f"{len(model.cells)} of {len(board.tasks)}"])
    is_bits = any(task.is_bits for task in tasks)
    yield "## Ranking"
    head = ["Rank", "Model", "Step", "Training tokens", "Bits per byte" if is_bits else "Mean", "Tasks scored"]
    yield format_markdown_table(head, rows)
    if at_chance := [task.name for task in board.tasks_at_chance]:
        yield f"These scores do not count, since all are at chance or at zero: {escape_markdown(_join(at_chance))}."
    if uneven := [task.name for task in board.tasks if not are_cut_alike(board.list_scores(task))]:
        yield (
            f"These do not count, since the models' texts were cut in other places: {escape_markdown(_join(uneven))}. "
            "Score all models on files of your own, with one `--window-bytes`."
        )
    if not tasks:
        yield "No task is left to rank by. Score held-out text, whose bits per byte tell any two models apart."
        return
    if is_bits:
        yield f"The ranking is by the mean bits per byte of {len(tasks)} task(s), of their text or their right answers."
    elif tasks[0].chance is None:
        yield "No task has a chance level, so there is no mean. Models are ranked by their places on each task."
    else:
        yield f"The mean is that of 100 × (score − chance) / (1 − chance) over {len(tasks)} task(s), ± its error."
    counted = {*at_chance, *uneven, *(task.name for task in tasks)}
    if left_out := [task.name for task in board.tasks if task.name not in counted]:
        yield f"Not in the ranking: {escape_markdown(_join(left_out))}."
    if len(board.rank_keys) < len(board.models):
        yield "A model that lacks one of the ranked tasks has no rank, and its mean is over those that it has."


def _render_warnings(board: Leaderboard) -> Iterator[str]:
    if found := list(_render_mismatches(board.tasks, board.models)):
        yield from ["## Different settings", "These scores cannot be compared as they stand.", *found]
    latest = (series[-1] for series in board.series.values())
    guessed = {model: [name for name, cell in model.cells.items() if cell.is_at_chance()] for model in latest}
    if rows := [[model, _join(names, 100)] for model, names in guessed.items() if names]:
        yield "## Still at chance"
        yield "These scores are not clearly above a guesser's, so they add only noise to a ranking."
        yield format_markdown_table(["Model", "Tasks"], rows)
    if lossy := _list_truncations(board):
        yield "## Cut prompts and answers"
        yield format_markdown_table(["Model", "Task", *_COUNTS.values()], lossy)
    failed = defaultdict(list)
    for label, entry in board.failures:
        failed[entry.error, label if entry.run is None else f"{label}:{entry.step}"].append(entry.benchmark)
    if failed:
        yield "## Not scored"
        reasons = ([who, _join(on), why] for (why, who), on in failed.items())
        yield format_markdown_table(["Model", "Benchmarks", "Why"], reasons)


def _list_truncations(board: Leaderboard) -> list[list[object]]:
    counts = ((each, name, cell.result["counts"]) for each in board.models for name, cell in each.cells.items())
    affected = [(model, name, own) for model, name, own in counts if sum(own.values()) > own["requests"]]
    return [[model, name, *(_format_count(own.get(key)) for key in _COUNTS)] for model, name, own in affected]


def _render_mismatches(tasks: list[TaskMetric], models: list[ModelRow]) -> Iterator[str]:
    rows: list[list[object]] = []
    for found in find_mismatches(tasks, models):
        values = "; ".join(f"{value} for {_join(holders, 3)}" for value, holders in found.values.items())
        rows.append([found.setting, values, _join(found.tasks)])
    if rows:
        yield format_markdown_table(["Setting", "Values", "Tasks"], rows)


def _render_comparison(board: Leaderboard, comparison: ModelComparison) -> Iterator[str]:
    baseline, other = comparison.baseline, comparison.other
    unlike = defaultdict(list)
    for found in find_mismatches(board.tasks, [baseline, other]):
        for name in found.tasks:
            unlike[name].append(escape_markdown(found.setting))
    rows: list[list[object]] = []
    for each in comparison.differences:
        name = each.task.name
        settings = sorted({own for names in unlike.values() for own in names}) if each.is_mean else unlike[name]
        warning = f"**different settings**: {', '.join(settings)}" * bool(settings)
        notes = Markdown("; ".join(filter(None, [escape_markdown(each.note), warning])))
        shown = Markdown("**Mean**") if each.is_mean else name
        rows.append([shown, _format_count(each.items), *format_difference(each), notes])
    yield f"## {escape_markdown(other)} against {escape_markdown(baseline)}"
    head = ["Task", "Items", "Difference", "95% interval", "Verdict", "Notes"]
    yield format_markdown_table(head, rows) if rows else "They have no task in common."


def _render_scores(board: Leaderboard) -> Iterator[str]:
    def shown(cell: TaskScore | None) -> str:
        if cell is None:
            return ""
        values = [each.cells[cell.task.name].value for each in board.models if cell.task.name in each.cells]
        is_best = len(set(values)) > 1 and cell.value == (max if cell.task.higher_is_better else min)(values)
        score = format_score(cell.task, cell.value, cell.stderr)
        return Markdown((f"**{score}**" if is_best else score) + " †" * cell.is_at_chance())

    yield "## Scores"
    yield "Score ± standard error, in percent where there is a chance level. The best is bold, and † is at chance."
    for start in range(0, len(board.models), _COLUMNS):
        models, rows = board.models[start : start + _COLUMNS], []
        for task in board.tasks:
            metric = task.metric + ("" if task.higher_is_better else " ↓")
            chance = "" if task.chance is None else format_value(task, task.chance)
            name = task.name + " (translated)" * (task.origin == "translated")
            cells = [each.cells.get(task.name) for each in models]
            rows.append([name, metric, chance, *map(shown, cells)])
            bits = [cell and cell.as_bits() for cell in cells]
            if (first := next(filter(None, bits), None)) and not task.is_bits:
                values = (format_score(cell.task, cell.value, cell.stderr) if cell else "" for cell in bits)
                rows.append(["", f"{first.task.metric} ↓", "", *values])
        yield format_markdown_table(["Task", "Metric", "Chance", *models], rows)


def _render_settings(board: Leaderboard) -> Iterator[str]:
    rows: list[list[object]] = []
    for label, series in board.series.items():
        used = [get_score_settings(cell) for model in series for cell in model.cells.values()]
        values = ({"none" if own[name] is None else str(own[name]) for own in used} for name in _USUAL)
        rows.append([label, *(_join(sorted(own)) for own in values)])
    yield "## Settings"
    yield format_markdown_table(["Model", *_USUAL], rows)
