"""Items, each of which depends on its recipe, the seed and its index alone.

A hash of a problem's content assigns it to a split for good. An item is drawn again until it lands in the split that
was asked for, so the splits share no prompt, whatever the seeds and however few problems a task has.
"""

import json
import random
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from llm_foundry.alignment.gym.languages import Language, load_language
from llm_foundry.alignment.gym.making.drawing import DIFFICULTIES, Draw, Materials, Problem, Redraw
from llm_foundry.alignment.gym.parsing.text import clean
from llm_foundry.alignment.gym.scoring import FORMAT_VERSION, score
from llm_foundry.alignment.gym.tasks import load_task
from llm_foundry.shared.chats.reasoning import join_reasoning
from llm_foundry.shared.utils.errors import UserError
from llm_foundry.shared.utils.seeds import derive_seed

_MOST_DRAWS = 3000


@dataclass(frozen=True)
class Recipe:
    language: str
    tasks: Sequence[str]
    difficulties: Sequence[int] = DIFFICULTIES
    split: str = "train"
    thinking: bool = False
    soft: bool = False
    materials: Materials = field(default_factory=Materials)


def make_item(recipe: Recipe, seed: int, index: int) -> dict[str, Any]:
    """Tasks take turns, and each goes through the difficulties, so any count is balanced."""
    language = load_language(recipe.language)
    turn, place = divmod(index, len(recipe.tasks))
    task = load_task(recipe.tasks[place])
    difficulty = recipe.difficulties[(turn + place) % len(recipe.difficulties)]
    rng = random.Random(derive_seed("gym", language.code, task.name, seed, index))
    head = {"id": f"{language.code}/{recipe.split}/{task.name}/{seed}/{index}", "task": task.name}
    head |= {"language": language.code}
    for _ in range(_MOST_DRAWS):
        draw = Draw(rng, task.name, language, difficulty, turn, recipe.materials)
        try:
            problem = task.generate(draw)
        except Redraw:
            continue
        if not problem.is_in(recipe.split, task.name):
            continue
        row: dict[str, Any] = {**head, "difficulty": difficulty, **_worded(problem, draw, recipe)}
        if (result := score(row, row["solution"])).reward != 1:
            raise UserError(
                f"The solution of {row['id']} fails its own check ({result.detail}). Look for the fault in the gym's "
                f"files for {language.code}. It is: {row['solution'][:200]}"
            )
        return row
    raise UserError(f"{task.name} has no {recipe.split} item of difficulty {difficulty} in {language.code}.")


def _worded(problem: Problem, draw: Draw, recipe: Recipe) -> dict[str, str]:
    language = draw.language
    wording = draw.rng.choice(language.wordings(f"tasks.{draw.task}.{problem.template}"))
    prompt = language.fill(wording, problem.slots)
    solution = problem.solution or problem.verifier.written(language)
    if problem.verifier.short_answer:
        prompt, solution = _with_answer_format(prompt, solution, language, draw.difficulty)
    arguments = {"version": FORMAT_VERSION, **problem.verifier.arguments()}
    if recipe.thinking:
        prompt += "\n\n" + language.say("replies.think")
        solution = join_reasoning(language.say("replies.thought"), solution)
    arguments |= {mode: True for mode in ("thinking", "soft") if getattr(recipe, mode)}
    return {"prompt": clean(prompt), "solution": clean(solution), "verifier": json.dumps(arguments, ensure_ascii=False)}


def _with_answer_format(prompt: str, answer: str, language: Language, difficulty: int) -> tuple[str, str]:
    """The easiest items ask for a bare answer, which the smallest models can learn."""
    gap = "\n\n" if "\n" in prompt else " "
    if difficulty == 1:
        return prompt + gap + language.say("replies.bare"), answer
    label = language["replies.labels"][0]
    return prompt + gap + language.say("replies.marked", label=label), f"{label}: {answer}"
