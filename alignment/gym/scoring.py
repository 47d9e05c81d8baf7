"""A completion's reward: the share of its row's checks that it passes, once it is a real attempt.

Where a guess is right with some chance, the reward is (share - chance) / (1 - chance), so that guessing earns 0.

Scoring uses no clock or signal, so it gives the same result in any thread or process.

The limits on work are 1,000,000 characters, 50,000 after the reasoning, 200 marked answers, and 1,000 digits in a
number. Comparing two formulas may take 5 seconds of CPU time and 1 GiB of memory.

The check of --thinking wants a single block of reasoning, of 3 words or more. It counts only if another check passes.
"""

import functools
import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from llm_foundry.alignment.gym import listed
from llm_foundry.alignment.gym.chance import estimate_chance
from llm_foundry.alignment.gym.languages import GymLanguage, load_language
from llm_foundry.alignment.gym.parsing.replies import GymReply
from llm_foundry.alignment.gym.tasks import load_task
from llm_foundry.alignment.gym.verifiers.base import Verifier
from llm_foundry.shared.answers.numbers import WorkLimitExceeded
from llm_foundry.shared.answers.replies import NoAttempt
from llm_foundry.shared.answers.text import split_words
from llm_foundry.shared.chats.reasoning import THINK_CLOSE
from llm_foundry.shared.utils.config import convert
from llm_foundry.shared.utils.errors import UserError, first_line

FORMAT_VERSION = 1
ANSWER_RULES = {"answer_rules": 2}
"""The fingerprint's entry for how answers are read. The first release, which took 5i for 5, had none."""
MAX_COMPLETION_CHARS = 1_000_000  # characters, reasoning included
MAX_REPLY_CHARS = 50_000  # characters after the reasoning
_MIN_THOUGHT_WORDS = 3


@dataclass(frozen=True)
class GymScore:
    """A completion's reward, and how it came about."""

    reward: float
    outcome: str
    """scored; no_attempt; timeout, past the limits on work; or error, where the row or a verifier is at fault"""
    detail: str = ""
    """The checks that failed, or why none was made."""
    checks: Mapping[str, bool] = field(default_factory=dict)
    chance: float = 0.0
    """How often a guess is right on this row."""


def correct_for_chance(share: float, chance: float) -> float:
    return (share - chance) / (1 - chance)


@dataclass(frozen=True)
class _Row:
    prompt: str
    language: GymLanguage
    verifier: Verifier
    thinking: bool
    soft: bool


def check_row(row: Mapping[str, Any]) -> None:
    """Raise `UserError` for a row that cannot be verified. Call it before training: `score` only reports "error"."""
    _parse(row)


def score(row: Mapping[str, Any], completion: str) -> GymScore:
    """Score a completion of a row. This never raises: the caller counts the outcomes."""
    chance = 0.0
    try:
        parsed = _parse(row)
        chance = 0.0 if listed.is_listed(row) else estimate_chance(row, parsed.language, parsed.verifier)
        checks = _run_checks(parsed, completion)
    except NoAttempt as reason:
        return GymScore(0.0, "no_attempt", str(reason), chance=chance)
    except (WorkLimitExceeded, RecursionError):
        outcome, detail = "timeout", "it is past the limits on work"
    except Exception as error:  # one reward for each completion, or the rest of a group would shift
        outcome, detail = "error", f"{type(error).__name__}: {first_line(error)}"
    else:
        failed = [name for name, passed in checks.items() if not passed]
        reward = correct_for_chance(1 - len(failed) / len(checks), chance)
        return GymScore(reward, "scored", ", ".join(failed), checks, chance)
    return GymScore(correct_for_chance(0, chance), outcome, detail, chance=chance)


def _run_checks(row: _Row, completion: str) -> dict[str, bool]:
    if not isinstance(completion, str):
        raise TypeError(f"the completion is {type(completion).__name__}, not text")
    if len(completion) > MAX_COMPLETION_CHARS or len(completion.rpartition(THINK_CLOSE)[2]) > MAX_REPLY_CHARS:
        raise WorkLimitExceeded
    reply = GymReply.parse(completion, row.prompt, row.language, row.soft)
    checks = row.verifier.check(reply)
    if row.thinking:  # the tags alone earn nothing
        has_thought = len(split_words(reply.reasoning)) >= _MIN_THOUGHT_WORDS and completion.count(THINK_CLOSE) == 1
        checks["thinking"] = has_thought and any(checks.values())
    return checks


def _parse(row: Mapping[str, Any]) -> _Row:
    where = f"Gym row {row['id']}" if row.get("id") is not None else "A gym row"
    is_listed = listed.is_listed(row)
    column = listed.IDS if is_listed else "verifier"
    for name in ("prompt",) if is_listed else ("task", "language", "prompt", "verifier"):
        if not isinstance(row.get(name), str) or not row[name]:
            raise UserError(f"{where} has no text in '{name}'. alignment/gym/generate.py writes such rows.")
    try:
        if is_listed:
            checks, language = listed.read_listed(row), load_language(row.get("language") or listed.LANGUAGE)
            return _Row(row["prompt"], language, listed.ListedChecks.of(checks), listed.THINKING in dict(checks), False)
        return _parse_cached(row["task"], load_language(row["language"]), row["prompt"], row["verifier"])
    except UserError as error:
        raise UserError(f"{where}: {error}") from None
    except (ValueError, RecursionError) as error:
        raise UserError(f"{where} has a bad '{column}': {error}.") from None


@functools.lru_cache(maxsize=64)  # a group of completions shares its row
def _parse_cached(task: str, language: GymLanguage, prompt: str, verifier: str) -> _Row:
    kind, arguments = load_task(task).verifier, json.loads(verifier)
    if not isinstance(arguments, dict):
        raise ValueError("it is no JSON object")
    if (version := arguments.pop("version", FORMAT_VERSION)) != FORMAT_VERSION:
        raise ValueError(f"it has version {version}, and this release reads version {FORMAT_VERSION}")
    thinking, soft = (convert(arguments.pop(mode, False), bool, mode) for mode in ("thinking", "soft"))
    return _Row(prompt, language, kind.parse(arguments), thinking, soft)
