"""How often a guess is right on a row. It comes from the row's task and difficulty, so stored rows need no column."""

import functools
import random
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from llm_foundry.alignment.gym.languages import Language
from llm_foundry.alignment.gym.making.drawing import DIFFICULTIES, Draw, Redraw
from llm_foundry.alignment.gym.tasks import load_task
from llm_foundry.alignment.gym.verifiers.base import Verifier
from llm_foundry.shared.inputs.records import to_number

_COUNTED_PROBLEMS = 1000
_HIGHEST = 0.95  # a split with a single answer would make a mistake cost without limit


def chance_of(row: Mapping[str, Any], language: Language, verifier: Verifier) -> float:
    """A row without a difficulty counts as easiest, and one without the gym's id as of the training split."""
    level = to_number(row.get("difficulty"))
    difficulty = int(level) if level is not None and level in DIFFICULTIES else 1
    if (chance := load_task(row["task"]).chance[difficulty - 1]) is None:
        split = "test" if "/test/" in str(row.get("id")) else "train"
        chance = _commonest_share(row["task"], language, difficulty, split)
    return min(max(chance, verifier.chance()), _HIGHEST)


@functools.cache
def _commonest_share(task: str, language: Language, difficulty: int, split: str) -> float:
    draw, answers = Draw(random.Random(0), task, language, difficulty), Counter[str]()
    while answers.total() < _COUNTED_PROBLEMS:
        with suppress(Redraw):
            if (problem := load_task(task).generate(draw)).is_in(split, task):
                answers[problem.verifier.written(language)] += 1
    return round(max(answers.values()) / answers.total(), 2)
