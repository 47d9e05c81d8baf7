"""What a command would do with its output, and how a dry run reports that."""

import json
from dataclasses import dataclass
from enum import StrEnum
from typing import Any

from llm_foundry.shared.utils.logs import redact


class Action(StrEnum):
    """What a stage does with its output folder."""

    NOTHING = "nothing"
    RUN = "run"
    OVERWRITE = "overwrite"
    RESTORE = "restore"
    """Drop an unfinished --append or --overwrite, and so bring back this command's own finished output."""


@dataclass(frozen=True)
class DryRunResult:
    """The answer to --dry-run."""

    action: Action
    script: str
    settings: dict[str, Any]
    output: str
    details: dict[str, Any]
    """A stage's `inputs` and `fingerprint`, or the scores that an evaluation lacks."""

    def to_json(self) -> str:
        shown = {"script": self.script, "settings": self.settings, **self.details, "output": self.output}
        return redact(json.dumps(shown | {"action": self.action}, indent=2))


class DryRunExit(Exception):
    """Ends a command where its work would begin, as argparse ends one after --help. `@script` catches it."""

    def __init__(self, result: DryRunResult) -> None:
        self.result = result
