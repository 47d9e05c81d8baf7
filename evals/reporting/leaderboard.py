"""Stored results as a table of models by tasks, with one metric for each task.

A score is at chance if it is at most 1.96 standard errors above it. The ranking allows for the luck of the best of many
models, and leaves out all tasks with a chance level if none stands out by more than the luckiest of that many would. It
then goes by the mean bits per byte of texts and right answers, or without those by places on the other tasks.
"""

import math
import os
from collections import defaultdict
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from statistics import NormalDist, fmean
from typing import Any

from llm_foundry.evals.benchmarks.catalogue import SuiteEntry
from llm_foundry.evals.benchmarks.kinds import IN_LANGUAGE_AND_ENDED, REPLY_METRICS
from llm_foundry.evals.results.statistics import ANSWER_BITS, ANSWER_PROB
from llm_foundry.evals.results.store import ScoreEntry, ScoreStore
from llm_foundry.shared.utils.errors import UserError, suggest
from llm_foundry.shared.utils.formatting import format_list
from llm_foundry.shared.utils.logs import log

_BITS = ("bits_per_byte", ANSWER_BITS)
_OF_TEXTS = ("bits_per_byte", "byte_perplexity", "word_perplexity")
_PREFERRED = ("bits_per_byte", "acc_norm", "acc", "exact_match", "f1", IN_LANGUAGE_AND_ENDED)


@dataclass(frozen=True)
class TaskMetric:
    """A column of the leaderboard: a task with the metric that is shown for it."""

    name: str
    metric: str
    chance: float | None
    higher_is_better: bool
    language: str | None = None
    origin: str | None = None

    @property
    def is_bits(self) -> bool:
        return self.metric in _BITS

    def normalise(self, value: Any) -> Any:
        """Scale a score so that 0 is a guesser's, and 100 a perfect one."""
        return 100 * (value - self.chance) / (1 - (self.chance or 0))


@dataclass(frozen=True)
class TaskScore:
    """One model's score on one task."""

    task: TaskMetric
    store: ScoreStore
    key: str

    @property
    def result(self) -> dict[str, Any]:
        return self.store.result(self.key)

    @property
    def summary(self) -> dict[str, Any]:
        return dict(self.result["tasks"][self.task.name])

    @property
    def value(self) -> float:
        return float(self.summary["metrics"][self.task.metric]["value"])

    @property
    def stderr(self) -> float | None:
        error: float | None = self.summary["metrics"][self.task.metric]["stderr"]
        return error

    def items(self) -> list[dict[str, Any]]:
        members = set(self.summary["members"])
        return [item for item in self.store.items(self.key) if item["task"] in members]

    @property
    def is_pseudo(self) -> bool:
        """Whether the score is itself a pseudo-likelihood, which sees both sides of a token and so looks better."""
        return self.result["used"].get("likelihood") == "pseudo" and (
            self.task.is_bits or "perplexity" in self.task.metric
        )

    @property
    def window_bytes(self) -> int | None:
        """The harness's own texts, which alone have a word perplexity under --window-bytes, are not cut by it."""
        return None if "word_perplexity" in self.summary["metrics"] else self.result["settings"].get("window_bytes")

    def as_bits(self) -> "TaskScore | None":
        """Return the same result as bits per byte, of its text or of its right answers."""
        metrics = self.summary["metrics"]
        named = (name for name in _BITS if metrics.get(name, {}).get("value") is not None)
        found = (replace(self.task, metric=name, chance=None, higher_is_better=False) for name in named)
        return next((replace(self, task=task) for task in found), None)

    def is_at_chance(self, among: int = 1) -> bool:
        """`among` is the number of scores that are tested at once, of which one may well be lucky."""
        if (chance := self.task.chance) is None:
            return False
        # A few items that all went well have no error of their own, and a guesser would have one.
        error = max(self.stderr or 0, math.sqrt(chance * (1 - chance) / self.summary["items"]))
        return self.value <= chance + NormalDist().inv_cdf(1 - 0.025 / among) * error


def are_cut_alike(cells: list[TaskScore]) -> bool:
    """Tell whether long texts were scored in the same pieces. A model that has fewer cuts needs fewer bits."""
    if not cells or cells[0].task.metric not in _OF_TEXTS:
        return True
    if (sizes := {cell.window_bytes for cell in cells}) != {None}:
        return len(sizes) == 1
    used = [cell.result["used"] for cell in cells]
    if all(len({own.get(name) for own in used} - {None}) < 2 for name in ("tokenizer", "max_length")):
        return True
    lengths = ((item.get("tokens", 0), cell.result["used"]["max_length"]) for cell in cells for item in cell.items())
    return all(tokens <= context for tokens, context in lengths)


@dataclass(eq=False)
class ModelRow:
    """A row of the leaderboard: a model, or one checkpoint of a run."""

    name: str
    label: str
    step: int | None
    tokens: int | None
    cells: dict[str, TaskScore] = field(default_factory=dict)
    is_one_of_many: bool = False

    def __str__(self) -> str:
        return f"{self.label}:{self.step}" if self.is_one_of_many else self.label

    def get_score(self, task: TaskMetric) -> TaskScore | None:
        cell = self.cells.get(task.name)
        return cell.as_bits() if cell and task.is_bits else cell

    def mean_bits(self, tasks: list[TaskMetric]) -> tuple[float, float | None] | None:
        """Return the mean of its bits per byte on those of `tasks` that it has, and the mean's error."""
        if not (cells := [cell for task in tasks if task.is_bits and (cell := self.get_score(task))]):
            return None
        errors = [cell.stderr for cell in cells if cell.stderr is not None]
        error = math.hypot(*errors) / len(cells) if len(errors) == len(cells) else None
        return fmean(cell.value for cell in cells), error

    def mean(self, tasks: list[TaskMetric]) -> tuple[float, float | None] | None:
        """Return the mean of its normalised scores on those of `tasks` that it has, and the mean's error."""
        cells = [self.cells[task.name] for task in tasks if task.name in self.cells and task.chance is not None]
        if not cells:
            return None
        errors = [100 * cell.stderr / (1 - (cell.task.chance or 0)) for cell in cells if cell.stderr is not None]
        error = math.hypot(*errors) / len(cells) if len(errors) == len(cells) else None
        return fmean(cell.task.normalise(cell.value) for cell in cells), error


@dataclass
class Leaderboard:
    """Models by tasks, with their ranking and their failures."""

    tasks: list[TaskMetric]
    models: list[ModelRow]
    """By model, then by step."""
    failures: list[tuple[str, ScoreEntry]]

    @cached_property
    def series(self) -> dict[str, list[ModelRow]]:
        found = defaultdict(list)
        for model in self.models:
            found[model.label].append(model)
        return found

    @cached_property
    def tasks_at_chance(self) -> list[TaskMetric]:
        """Those on which every model is at chance or at zero, so that they would only add noise."""

        def says_nothing(task: TaskMetric, among: int = 1) -> bool:
            cells = self.list_scores(task)
            return bool(cells) and all(cell.is_at_chance(among * len(cells)) or not cell.value for cell in cells)

        # Of a large suite, one task may well be lucky too, and would then decide the ranking alone.
        guessable = [task for task in self.tasks if task.chance is not None]
        among = len(guessable) if all(says_nothing(task, len(guessable)) for task in guessable) else 1
        return [task for task in self.tasks if task.higher_is_better and says_nothing(task, among)]

    @cached_property
    def ranked_tasks(self) -> list[TaskMetric]:
        """The tasks that tell models apart: those with a chance level, or else bits per byte, or else any others.

        Of these, they are the ones of the model that has the most, since means over different tasks cannot be ranked.
        """
        telling = [task for task in self.tasks if task not in self.tasks_at_chance]
        cells = [(name, cell.as_bits()) for model in self.models for name, cell in model.cells.items()]
        bits = sorted({cell.task for _, cell in cells if cell}, key=lambda task: task.name)
        partial = {name for name, cell in cells if not cell}  # the first release kept no bits of right answers
        bits = [task for task in bits if task.name not in partial] or bits
        bits, telling = (list(filter(self._is_comparable, tasks)) for tasks in (bits, telling))
        counted = [task for task in telling if task.chance is not None] or bits or telling
        return max((list(filter(model.get_score, counted)) for model in self.models), key=len)

    def list_scores(self, task: TaskMetric) -> list[TaskScore]:
        return [cell for model in self.models if (cell := model.get_score(task))]

    def _is_comparable(self, task: TaskMetric) -> bool:
        cells = self.list_scores(task)
        return len({cell.is_pseudo for cell in cells}) < 2 and are_cut_alike(cells)

    @cached_property
    def rank_keys(self) -> dict[ModelRow, float]:
        """For the models that have all ranked tasks: the mean, or minus the bits per byte, or the models beaten."""
        tasks = self.ranked_tasks
        whole = [model for model in self.models if tasks and all(map(model.get_score, tasks))]

        def beaten(model: ModelRow, task: TaskMetric) -> int:
            own, sign = model.cells[task.name].value, 1 if task.higher_is_better else -1
            return sum(sign * (own - other.cells[task.name].value) > 0 for other in whole)

        def get_key(model: ModelRow) -> float:
            if mean := model.mean(tasks):
                return mean[0]
            return -bits[0] if (bits := model.mean_bits(tasks)) else sum(beaten(model, task) for task in tasks)

        return {model: get_key(model) for model in whole}

    def ranking(self) -> list[tuple[int | None, ModelRow]]:
        ordered = sorted(self.rank_keys, key=lambda model: -self.rank_keys[model])
        ranks = [(1 + sum(other > self.rank_keys[each] for other in self.rank_keys.values()), each) for each in ordered]
        return [*ranks, *((None, model) for model in self.models if model not in self.rank_keys)]

    def find(self, word: str) -> ModelRow:
        """Return the model that --compare names. Without a step, a run stands for its last checkpoint."""
        for model in reversed(self.models):
            names = (model.label, model.name)
            if word.startswith(f"{model.name}="):  # as it was given to run.py
                return model
            if os.path.normpath(word) in (*names, *(f"{name}:{model.step}" for name in names)):
                return model
        raise UserError(f"--compare {word}: no such model. {suggest(word, map(str, self.models))}".strip())


def read_leaderboard(inputs: list[Path], suite: dict[str, SuiteEntry] | None) -> Leaderboard:
    stores = [ScoreStore(path) for path in inputs]
    entries, failures = [], []
    for store in stores:
        if not (own := store.entries()):
            raise UserError(f"--input {store.root} holds no scores. Give a folder that evals/run.py wrote.")
        entries += [(store, entry) for entry in own if suite is None or entry.benchmark in suite]
        failures += [(store, entry) for entry in store.failures() if suite is None or entry.benchmark in suite]
    labels = _label_models(entries + failures)
    tasks: dict[str, TaskMetric] = {}
    models: dict[tuple[str, int], ModelRow] = {}
    listings: dict[str, set[SuiteEntry]] = defaultdict(set)
    lacking: set[str] = set()
    about: dict[str, dict[str, Any]] = defaultdict(dict)  # from any entry that knows, as an older one does not
    for store, entry in entries:
        about[entry.benchmark] |= entry.get_labels(store.result(entry.key))
    for store, entry in entries:
        label, result = labels[store.root, entry.model], store.result(entry.key)
        listing = suite[entry.benchmark] if suite else SuiteEntry(None, entry.metric, entry.chance)
        listings[entry.benchmark].add(listing)
        model = models.setdefault((label, entry.step or 0), ModelRow(entry.model, label, entry.step, entry.tokens))
        for name in result["shown"]:
            metrics = result["tasks"][name]["metrics"]
            if listing.metric in (ANSWER_PROB, ANSWER_BITS) and listing.metric not in metrics:
                lacking.add(f"{label} on {name}")
                continue
            chosen = choose_metric(name, result["tasks"][name], listing)
            task = tasks.setdefault(name, replace(chosen, **about[entry.benchmark]))
            if metrics.get(task.metric, {}).get("value") is not None:
                model.cells[name] = TaskScore(task, store, entry.key)
    if unsettled := sorted(name for name, own in listings.items() if len(own) > 1):
        log.warning(f"The scores of {', '.join(unsettled)} name different metrics or chances. Choose with --suite.")
    if lacking:
        log.warning(
            f"Left out, for want of the right answer's score that a suite names: {format_list(sorted(lacking))}. "
            "If the first release made them, score them into a new output."
        )
    if not any(model.cells for model in models.values()):
        raise UserError("No score is left to report." + " None is of a benchmark in --suite." * bool(suite))
    failed = [(labels[store.root, entry.model], entry) for store, entry in failures]
    board = Leaderboard([tasks[name] for name in sorted(tasks)], [models[key] for key in sorted(models)], failed)
    for model in board.models:
        model.is_one_of_many = len(board.series[model.label]) > 1
    return board


def choose_metric(name: str, summary: dict[str, Any], listing: SuiteEntry) -> TaskMetric:
    metrics = summary["metrics"]
    preferred = [listing.metric] if listing.metric else _PREFERRED
    named = (key for wanted in preferred for key in metrics if wanted in (key, key.split(",")[0]))
    if (metric := next(named, None if listing.metric else next(iter(metrics)))) is None:
        raise UserError(f"A suite gives {name} the metric '{listing.metric}'. It has: {', '.join(metrics)}.")
    chance, kind = listing.chance, metric.split(",")[0]
    if chance is None and kind in ("acc", "acc_norm", "acc_bytes", "exact_match", ANSWER_PROB, *REPLY_METRICS):
        chance = summary["guessing"] or 0.0
    higher_is_better = metrics[metric]["higher_is_better"]
    return TaskMetric(name, metric, chance if higher_is_better else None, higher_is_better)


def _label_models(entries: list[tuple[ScoreStore, ScoreEntry]]) -> dict[tuple[Path, str], str]:
    """Drop the folders that all paths share. A name whose outputs disagree is told apart by its output."""
    seen: dict[tuple[str, int | None, str | None], set[str]] = defaultdict(set)
    for _, entry in entries:
        seen[entry.model, None, None].add(entry.run or entry.weights)
        seen[entry.model, entry.step, entry.benchmark].add("" if entry.error else entry.key)
    inputs = {(store.root, entry.model) for store, entry in entries}
    unclear = {model for (model, *_), values in seen.items() if len(values - {""}) > 1}
    names, roots = (_shorten_paths({str(pair[side]) for pair in inputs}) for side in (1, 0))
    return {(root, name): names[name] + f" in {roots[str(root)]}" * (name in unclear) for root, name in inputs}


def _shorten_paths(names: set[str]) -> dict[str, str]:
    paths = [name for name in names if os.path.isabs(name)]
    shared = os.path.commonpath([os.path.dirname(path) for path in paths]) if paths else ""
    short = {name: os.path.relpath(name, shared) if name in paths else name for name in names}
    return short if len(set(short.values())) == len(short) else {name: name for name in names}
