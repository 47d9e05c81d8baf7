"""Paired bootstrap between models: both are resampled on the same items, so an item's difficulty cancels.

It covers means, perplexities, bits per byte, F1, chrF and Pearson's correlation. `find_mismatches` looks at the back
end, dtype, batch size, BOS, template, shots, seed, generation settings, task versions, items, windows, likelihoods
summed in 16 bits, pseudo-likelihood, a probe's training, and the context length and tokenizer where they matter.
"""

import json
from collections import defaultdict
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from llm_foundry.evals.reporting.leaderboard import Leaderboard, ModelRow, TaskMetric, TaskScore, are_cut_alike
from llm_foundry.evals.results.statistics import Array, list_statistics, match_statistics
from llm_foundry.shared.utils.seeds import derive_seed

# Five items that all favour one side are a coin's work once in 16 times, whatever the interval says.
MIN_DIFFERING = 6
MEAN_SCORE = TaskMetric("score", "mean", 0.0, higher_is_better=True)  # from 0 for a guesser to 1
MEAN_BITS = TaskMetric("bits per byte", "mean", None, higher_is_better=False)

Item = dict[str, Any]


@dataclass(frozen=True)
class ScoreDifference:
    """The difference between two models on one task, with its resamples."""

    task: TaskMetric
    before: float
    value: float
    items: int
    differing: int = 0
    resampled: Array | None = field(default=None, repr=False)
    note: str = ""
    resampled_before: Array | None = field(default=None, repr=False)

    def as_relative(self) -> "ScoreDifference":
        """Return it as a share of the baseline's score."""
        with np.errstate(all="ignore"):
            change, baseline = self.resampled, self.resampled_before
            draws = None if change is None or baseline is None else change / baseline
            return replace(self, before=1, value=float(np.divide(self.value, self.before)), resampled=draws)

    @property
    def is_mean(self) -> bool:
        return self.task in (MEAN_SCORE, MEAN_BITS)

    @property
    def interval(self) -> tuple[float, float] | None:
        if self.resampled is None or not np.isfinite(self.resampled).all():
            return None
        low, high = np.percentile(self.resampled, [2.5, 97.5])
        return float(low), float(high)

    @property
    def verdict(self) -> str:
        if (interval := self.interval) is None:
            return "no interval"
        if interval[0] <= 0 <= interval[1] or self.differing < MIN_DIFFERING:
            return "not clear"
        return "better" if (interval[0] > 0) == self.task.higher_is_better else "worse"


@dataclass(frozen=True)
class ModelComparison:
    """A model's differences from a baseline."""

    baseline: ModelRow
    other: ModelRow
    differences: list[ScoreDifference]
    """In each task's own metric, and then their mean."""
    answer_bits: list[ScoreDifference]
    """In bits per byte, for the tasks whose own metric is another."""


def compare(board: Leaderboard, baseline: ModelRow, other: ModelRow) -> ModelComparison:
    shared = [task.name for task in board.tasks if task.name in baseline.cells and task.name in other.cells]
    pairs = [(baseline.cells[name], other.cells[name]) for name in shared]
    found = [compare_scores(*pair) for pair in pairs]
    if sum(each.task.chance is not None for each in found) > 1 and (mean := average(found)):
        found.append(mean)
    bits = ((first.as_bits(), second.as_bits()) for first, second in pairs if not first.task.is_bits)
    return ModelComparison(baseline, other, found, [compare_scores(old, new) for old, new in bits if old and new])


def average(differences: list[ScoreDifference], bits: bool = False) -> ScoreDifference | None:
    """Return the mean over the tasks that have a chance level, each scaled from that to 1, or over bits per byte."""
    parts = [each for each in differences if (each.task.is_bits if bits else each.task.chance is not None)]
    if not parts:
        return None
    chances = np.array([each.task.chance or 0 for each in parts])
    weights = 1 / (1 - chances) / len(parts)
    has_draws = all(each.resampled is not None for each in parts)
    return ScoreDifference(
        MEAN_BITS if bits else MEAN_SCORE,
        float(weights @ ([each.before for each in parts] - chances)),
        float(weights @ [each.value for each in parts]),
        sum(each.items for each in parts),
        sum(each.differing for each in parts),
        weights @ np.array([each.resampled for each in parts]) if has_draws else None,
        resampled_before=weights @ np.array([each.resampled_before for each in parts]) if has_draws else None,
    )


def pair_items(first: list[Item], second: list[Item]) -> tuple[list[Item], list[Item]]:
    """Return the items that two scores have in common, in one order."""
    old, new = ({(item["task"], item["id"], item["hash"]): item for item in own} for own in (first, second))
    return [old[key] for key in old if key in new], [new[key] for key in old if key in new]


def compare_scores(first: TaskScore, second: TaskScore) -> ScoreDifference:
    task, metric = first.task, first.task.metric
    whole = first.items(), second.items()
    old, new = pair_items(*whole)
    kinds = match_statistics(whole[0], metric, first.value) & match_statistics(whole[1], metric, second.value)
    if (is_mixed := first.is_pseudo != second.is_pseudo) or not are_cut_alike([first, second]):
        note = "one is a pseudo-likelihood" if is_mixed else "cut into other pieces, so give one --window-bytes"
        return ScoreDifference(task, first.value, second.value - first.value, len(old), note=note)
    if len(old) < 2 or not kinds:
        note = "too few items in common" if len(old) < 2 else "its metric cannot be resampled"
        return ScoreDifference(task, first.value, second.value - first.value, len(old), note=note)
    before, after = (list_statistics(items, metric)[min(kinds)] for items in (old, new))
    seed = derive_seed(0, "comparison", task.name)
    differing = sum(a["values"][metric] != b["values"][metric] for a, b in zip(old, new, strict=True))
    note = "" if len(old) == len(whole[0]) == len(whole[1]) else "only the items in common"
    with np.errstate(all="ignore"):
        baseline = before.resample(seed)
        resampled = after.resample(seed) - baseline
    change = after.value() - before.value()
    return ScoreDifference(task, before.value(), change, len(old), differing, resampled, note, baseline)


@dataclass(frozen=True)
class SettingMismatch:
    """A setting in which the scores of some tasks differ between models."""

    setting: str
    values: dict[str, list[ModelRow]]
    tasks: list[str]


def find_mismatches(tasks: list[TaskMetric], models: list[ModelRow]) -> list[SettingMismatch]:
    """Return the settings in which scores of one task differ. Tasks that differ in the same way are joined."""
    found: dict[str, SettingMismatch] = {}
    for task in tasks:
        cells = {model: model.cells[task.name] for model in models if task.name in model.cells}
        # A context's length moves a score only where something was cut, or read in windows.
        is_bounded = any(cell.result["counts"]["prompts_cut"] or "byte" in task.metric for cell in cells.values())
        is_bounded |= "word_perplexity" in task.metric
        values: dict[str, dict[str, list[ModelRow]]] = defaultdict(lambda: defaultdict(list))
        for model, cell in cells.items():
            for name, value in get_score_settings(cell).items():
                values[name][value if isinstance(value, str) else json.dumps(value, sort_keys=True)].append(model)
        if not are_cut_alike(list(cells.values())):
            for model, cell in cells.items():
                values["tokenizer"][cell.result["used"].get("tokenizer", "unknown")[:8]].append(model)
        for name, own in values.items():
            if len(own) > 1 and (name != "max_length" or is_bounded):
                key = repr([name, {value: list(map(str, holders)) for value, holders in own.items()}])
                found.setdefault(key, SettingMismatch(name, dict(own), [])).tasks.append(task.name)
    return list(found.values())


def list_mismatched_settings(tasks: list[TaskMetric], models: list[ModelRow]) -> list[str]:
    """Return the names of the settings that `find_mismatches` finds."""
    return sorted({each.setting for each in find_mismatches(tasks, models)})


def _has_rounded_likelihoods(result: dict[str, Any]) -> bool:
    """Tell whether the harness summed them in 16 bits, as it did in the first release."""
    used = result["used"]
    is_harness = (
        result["settings"]["backend"] == "transformers" and "likelihood" not in used and not result["generation"]
    )
    return is_harness and used.get("softmax_dtype", used["dtype"]) in ("bfloat16", "float16") and "probe" not in used


def get_score_settings(cell: TaskScore) -> dict[str, Any]:
    result, summary = cell.result, cell.summary
    asked, used = result["settings"], result["used"]
    return {
        **{name: asked[name] for name in ("backend", "limit", "system_prompt", "seed", "model_args")},
        **{name: used[name] for name in ("dtype", "batch_size", "max_length", "add_bos", "chat_template")},
        "likelihood": used.get("likelihood", "exact"),
        "rounded_likelihoods": _has_rounded_likelihoods(result),
        "window_bytes": asked.get("window_bytes") if "byte" in cell.task.metric else None,
        "probe": used.get("probe"),
        "shots": summary["shots"],
        "generation": [*result["generation"].values()][:1],
        "think_end_token": used["think_end_token"] if result["generation"] else None,
        "task_version": summary["version"],
        "definition": result["definition"][:8],
        "items": summary["data"],
        "lm-eval": result["harness"],
    }
