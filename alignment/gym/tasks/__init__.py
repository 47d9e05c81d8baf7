"""The tasks: one file each, in a folder for their family.

A file has a docstring, `generate(draw) -> Problem`, and `VERIFIER`, the class that checks the replies to it. A task
with few answers also has `CHANCE`: for each difficulty, how often a guess is right, or None to have that counted.

`VERIFIER` is one of `Number`, `Choice`, `Items`, `Exact`, `Date` and `Time`, or a class in the same file. A `Choice`
needs no `CHANCE`.
"""

import functools
import importlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from llm_foundry.alignment.gym.making.drawing import DIFFICULTIES, Draw, Problem
from llm_foundry.alignment.gym.verifiers.base import Verifier
from llm_foundry.shared.utils.errors import UserError, suggest

_FILES = {path.stem: path for path in sorted(Path(__file__).parent.glob("*/[a-z]*.py"))}
TASK_NAMES = sorted(_FILES)
BANK_TASK = "question_bank"
_FOLDERS = sorted({path.parent for path in _FILES.values()})
FAMILIES = {folder.name: [name for name, path in _FILES.items() if path.parent == folder] for folder in _FOLDERS}


@dataclass(frozen=True)
class GymTask:
    """A loaded task file."""

    name: str
    summary: str
    generate: Callable[[Draw], Problem]
    verifier: type[Verifier]
    chance: Sequence[float | None]

    @property
    def is_guessable(self) -> bool:
        return any(each != 0 for each in self.chance) or self.verifier.get_chance is not Verifier.get_chance


def select_tasks(names: Sequence[str] | None, has_bank: bool = False) -> list[str]:
    """Return the tasks that these names of tasks and families mean, or all of them."""
    if unknown := [name for name in names or () if name not in _FILES and name not in FAMILIES]:
        raise UserError(f"The gym has no task or family '{unknown[0]}'. {suggest(unknown[0], [*_FILES, *FAMILIES])}")
    chosen = {task for name in names or FAMILIES for task in FAMILIES.get(name, [name])}
    if not has_bank and BANK_TASK in (names or ()):
        raise UserError(f"{BANK_TASK} needs --bank.")
    if has_bank and BANK_TASK not in chosen:
        raise UserError(f"--bank is only for the task {BANK_TASK}. Add it to --task.")
    return [name for name in TASK_NAMES if name in chosen and (has_bank or name != BANK_TASK)]


@functools.cache
def load_task(name: str) -> GymTask:
    if name not in _FILES:
        raise UserError(f"The gym has no task '{name}'. {suggest(name, TASK_NAMES)}".strip())
    family = _FILES[name].parent.name
    module = importlib.import_module(f"{__name__}.{family}.{name}")
    summary, chance = (module.__doc__ or "").split("\n")[0], getattr(module, "CHANCE", [0] * len(DIFFICULTIES))
    return GymTask(name, summary, module.generate, module.VERIFIER, chance)
