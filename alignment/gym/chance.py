"""The chance baseline: how often a guess is right. It follows from task and difficulty, so rows need no column.

A task's `CHANCE` or its number of options gives it, and else it is 0. At difficulties 1 and 2, `boolean_expression`
has the share of the commoner answer in the row's language and split, which is 0.9 for the easiest English test rows.
"""

import functools
import random
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from llm_foundry.alignment.gym.languages import GymLanguage
from llm_foundry.alignment.gym.making.drawing import DIFFICULTIES, Draw, Redraw
from llm_foundry.alignment.gym.tasks import load_task
from llm_foundry.alignment.gym.verifiers.base import Verifier
from llm_foundry.shared.inputs.records import to_number

_SAMPLE_SIZE = 1000
_MAX_CHANCE = 0.95  # a split with a single answer would make a mistake cost without limit


def estimate_chance(row: Mapping[str, Any], language: GymLanguage, verifier: Verifier) -> float:
    """Return a row's baseline. The default difficulty is 1, and the split is train unless the id says test."""
    level = to_number(row.get("difficulty"))
    difficulty = int(level) if level is not None and level in DIFFICULTIES else 1
    if (chance := load_task(row["task"]).chance[difficulty - 1]) is None:
        split = "test" if "/test/" in str(row.get("id")) else "train"
        chance = _get_majority_share(row["task"], language, difficulty, split)
    return min(max(chance, verifier.get_chance()), _MAX_CHANCE)


@functools.cache
def _get_majority_share(task: str, language: GymLanguage, difficulty: int, split: str) -> float:
    draw, answers = Draw(random.Random(0), task, language, difficulty), Counter[str]()
    while answers.total() < _SAMPLE_SIZE:
        with suppress(Redraw):
            if (problem := load_task(task).generate(draw)).is_in(split, task):
                answers[problem.verifier.format_answer(language)] += 1
    return round(max(answers.values()) / answers.total(), 2)
