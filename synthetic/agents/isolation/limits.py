"""The limits on an agent's code, and their flags. Nothing heavy is imported here."""

import argparse
import os
from dataclasses import dataclass, field
from typing import Any, ClassVar

from llm_foundry.shared.flags import at_least
from llm_foundry.shared.serving.options import json_object
from llm_foundry.shared.utils.units import parse_memory

CONTAINERS = {"docker": "DOCKER_", "e2b": "E2B_", "modal": "MODAL_", "blaxel": "BL_"}
"""smolagents' container executors, and how the variables of each one's client begin."""
OUT_OF_MEMORY = 86
"""The exit code of a task's process after a MemoryError."""


@dataclass(frozen=True)
class SandboxLimits:
    """What a task's code may do and use."""

    ALWAYS_RECORDED: ClassVar = ["tools", "step_timeout", "task_memory", "max_observation", "guard", "container"]
    ALWAYS_RECORDED += ["container_args"]
    EXCLUDED_FROM_FINGERPRINT = ("libraries", "allow_unconfined")
    """Like the Python environment, these are no part of a fingerprint, so that a run can go on elsewhere."""

    tools: list[str] = field(default_factory=lambda: ["files", "math"])
    step_timeout: int = 120
    """In seconds."""
    task_memory: int = 2048
    """In MiB."""
    max_observation: int = 8000
    """In characters."""
    guard: bool = True
    container: str | None = None
    container_args: dict[str, Any] = field(default_factory=dict)
    libraries: list[str] = field(default_factory=list)
    allow_unconfined: bool = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "tools", sorted(set(self.tools) - {"none"}))


def add_limit_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("the agent's code", "By default, the kernel confines it to a folder of its own.")
    flag, defaults = add.add_argument, SandboxLimits()
    flag("--tools", nargs="+", choices=["files", "math", "web", "none"], default=defaults.tools, help="groups of them")
    flag("--step-timeout", type=at_least(1), default=defaults.step_timeout, metavar="SECONDS", help="for a step's code")
    flag("--task-memory", type=_memory, default="2G", metavar="SIZE", help="for each of a task's processes")
    what = "a longer output loses its middle"
    flag("--max-observation", type=at_least(100), default=defaults.max_observation, metavar="CHARACTERS", help=what)
    what = "keep the code from other programs, the network and files outside its folder"
    flag("--guard", action=argparse.BooleanOptionalAction, default=defaults.guard, help=what)
    what = "more folders that the code may read: your own modules, an editable install, a library found by its RPATH"
    flag("--libraries", nargs="+", type=_folder, default=[], metavar="DIR", help=what)
    what = "where no sandbox works, let the code read, change and delete your files"
    flag("--allow-unconfined", action="store_true", help=what)
    flag("--container", choices=list(CONTAINERS), help="run the code in this executor of smolagents")
    flag("--container-args", type=json_object, default={}, metavar="JSON", help="that executor's keyword arguments")


def _folder(text: str) -> str:
    if not os.path.isdir(text):
        raise argparse.ArgumentTypeError(f"'{text}' is no folder")
    return os.path.abspath(text)


def _memory(text: str) -> int:
    if (amount := parse_memory(text)) < 256:
        raise argparse.ArgumentTypeError(f"'{text}' is less than 256M, and Python and its libraries need half of that")
    return amount
