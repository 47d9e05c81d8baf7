"""Making one gym row, which depends on its config, the seed and its index alone.

A hash of a problem's content assigns it to a split for good. An item is drawn again until it lands in the split that
was asked for, so the splits share no prompt, whatever the seeds and however few problems a task has.

One problem in five is a test problem. A larger count begins with the rows of a smaller one. `verifier` is a JSON string
so that the column has one type for all tasks. Each solution is scored as its row is made, which proves that the problem
can be solved. Difficulty 1 asks for a bare answer and the others for a marked one, but either form is accepted.
"""

import json
import random
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from llm_foundry.alignment.gym.languages import GymLanguage, load_language
from llm_foundry.alignment.gym.making.drawing import DIFFICULTIES, Draw, Problem, Redraw, TaskResources
from llm_foundry.alignment.gym.scoring import FORMAT_VERSION, score
from llm_foundry.alignment.gym.tasks import load_task
from llm_foundry.shared.answers.text import clean
from llm_foundry.shared.chats.reasoning import join_reasoning
from llm_foundry.shared.utils.errors import UserError
from llm_foundry.shared.utils.seeds import derive_seed

_MAX_DRAWS = 3000


@dataclass(frozen=True)
class ItemConfig:
    """What to draw rows from: a language, tasks, difficulties and a split."""

    language: str
    tasks: Sequence[str]
    difficulties: Sequence[int] = DIFFICULTIES
    split: str = "train"
    thinking: bool = False
    soft: bool = False
    resources: TaskResources = field(default_factory=TaskResources)
    lengths: Sequence[int] = ()
    """Of haystacks, for a curve: each problem is then drawn at every length."""


def make_item(config: ItemConfig, seed: int, index: int) -> dict[str, Any]:
    """Return a row. Tasks take turns, and each goes through the difficulties, so any count is balanced."""
    if config.lengths[1:]:
        index, which = divmod(index, len(config.lengths))
        resources = replace(config.resources, haystack_tokens=(length := config.lengths[which]))
        at_length = make_item(replace(config, resources=resources, lengths=()), seed, index)
        return at_length | {"id": f"{at_length['id']}/{length}", "haystack_tokens": length}
    language = load_language(config.language)
    turn, place = divmod(index, len(config.tasks))
    task = load_task(config.tasks[place])
    difficulty = config.difficulties[(turn + place) % len(config.difficulties)]
    rng = random.Random(derive_seed("gym", language.code, task.name, seed, index))
    head = {"id": f"{language.code}/{config.split}/{task.name}/{seed}/{index}", "task": task.name}
    head |= {"language": language.code}
    for _ in range(_MAX_DRAWS):
        draw = Draw(rng, task.name, language, difficulty, turn, config.resources)
        try:
            problem = task.generate(draw)
        except Redraw:
            continue
        if not problem.is_in(config.split, task.name):
            continue
        row: dict[str, Any] = {**head, "difficulty": difficulty, **_render_problem(problem, draw, config)}
        if (result := score(row, row["solution"])).reward != 1:
            raise UserError(
                f"The solution of {row['id']} fails its own check ({result.detail}). Look for the fault in the gym's "
                f"files for {language.code}. It is: {row['solution'][:200]}"
            )
        return row
    raise UserError(f"{task.name} has no {config.split} item of difficulty {difficulty} in {language.code}.")


def _render_problem(problem: Problem, draw: Draw, config: ItemConfig) -> dict[str, str]:
    language = draw.language
    wording = draw.rng.choice(language.get_templates(f"tasks.{draw.task}.{problem.template}"))
    prompt = language.fill(wording, problem.slots)
    solution = problem.solution or problem.verifier.format_answer(language)
    if problem.verifier.short_answer:
        prompt, solution = _add_answer_format(prompt, solution, language, draw.difficulty)
    arguments = {"version": FORMAT_VERSION, **problem.verifier.to_dict()}
    if config.thinking:
        prompt += "\n\n" + language.say("replies.think")
        solution = join_reasoning(language.say("replies.thought"), solution)
    arguments |= {mode: True for mode in ("thinking", "soft") if getattr(config, mode)}
    return {"prompt": clean(prompt), "solution": clean(solution), "verifier": json.dumps(arguments, ensure_ascii=False)}


def _add_answer_format(prompt: str, answer: str, language: GymLanguage, difficulty: int) -> tuple[str, str]:
    """Say how to answer. The easiest items ask for a bare answer, which the smallest models can learn."""
    gap = "\n\n" if "\n" in prompt else " "
    if difficulty == 1:
        return prompt + gap + language.say("replies.bare"), answer
    label = language["replies.labels"][0]
    return prompt + gap + language.say("replies.marked", label=label), f"{label}: {answer}"
