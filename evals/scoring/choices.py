"""Scores of a choice task that move while its accuracy is still at chance. They need no further requests.

If an item has several right answers, their probabilities are added, and the bits are the first one's. An answer's bytes
include its leading space.
"""

import math
from typing import Any

import numpy as np

from llm_foundry.evals.results.statistics import ANSWER_BITS, ANSWER_PROB, bootstrap_stderr, list_statistics, to_finite

Item = dict[str, Any]
Sample = dict[str, Any]  # the harness's record of an item


def find_right_choices(task: Any, sample: Sample) -> list[int]:
    """Return the numbers of an item's right choices, as the harness reads its label. A bad label has none."""
    choices = task.doc_to_choice(sample["doc"])
    label = task.doc_to_text(sample["doc"]) if task.multiple_input else sample["target"]
    numbers = (choices.index(each) if each in choices else each for each in np.array(label, object).reshape(-1))
    return [int(number) for number in numbers if number in range(len(choices))]


def has_right_choices(task: Any, samples: list[Sample]) -> bool:
    """Tell whether labels name the right choices. A task that scores itself, as CrowS-Pairs does, may ignore them."""
    return not task.config.process_results or all(
        sample.get("acc") == (int(np.argmax(_get_likelihoods(task, sample))) in find_right_choices(task, sample))
        for sample in samples
    )


def score_right_choice(task: Any, sample: Sample) -> dict[str, Any]:
    """Return the right answer's share of the choices' probability, and its log-likelihood with its bytes."""
    likelihoods, right = _get_likelihoods(task, sample), find_right_choices(task, sample)
    if not right:
        return {ANSWER_PROB: 0.0, ANSWER_BITS: (0.0, 0)}
    share = math.exp(np.logaddexp.reduce(likelihoods[right]) - np.logaddexp.reduce(likelihoods))
    _, continuation = sample["arguments"][right[0]]
    return {ANSWER_PROB: share, ANSWER_BITS: (float(likelihoods[right[0]]), len(continuation.encode()))}


def list_picks(task: Any, sample: Sample) -> dict[str, int]:
    """Return the choice that each of the harness's accuracies takes for the model's."""
    choices, likelihoods = list(map(str, task.doc_to_choice(sample["doc"]))), _get_likelihoods(task, sample)
    lengths = {"acc": 1, "acc_norm": list(map(len, choices)), "acc_bytes": [len(each.encode()) for each in choices]}
    with np.errstate(all="ignore"):
        return {metric: int(np.argmax(likelihoods / np.array(own))) for metric, own in lengths.items()}


def summarize_right_choices(items: list[Item]) -> dict[str, dict[str, Any]]:
    """Return those two scores over all of a task's or a group's items, if each has them."""
    metrics = {}
    for name in (ANSWER_PROB, ANSWER_BITS):
        for statistic in list_statistics(items, name)[:1]:
            value = to_finite(statistic.value())
            error = bootstrap_stderr(items, name, value)
            metrics[name] = {"value": value, "stderr": error, "higher_is_better": name == ANSWER_PROB}
    return metrics


def _get_likelihoods(task: Any, sample: Sample) -> Any:
    """For acc_mutual_info, more requests follow those of the choices."""
    count = len(task.doc_to_choice(sample["doc"]))
    return np.array([likelihood for likelihood, _ in sample["filtered_resps"][:count]])
