"""A user's instructions as a task: does the model reply in their language, and does it stop?

A reply is `in_language` if that is the likeliest language of what follows its reasoning. Without a `language` column,
two thirds of the instructions must be in one. Of a chat, only the first question is asked, after its system prompt.
"""

from collections import Counter
from functools import partial
from typing import Any

from llm_foundry.evals.benchmarks.kinds import ENDED, NO_LID, REPLY_METRICS
from llm_foundry.shared.models.language_id import FastTextIdentifier
from llm_foundry.shared.utils.errors import UserError

_REPLY_TOKENS = 1024

Item = dict[str, Any]


class GeneratedText(str):
    """A reply, which also tells whether the model ended it or ran out of tokens."""

    ended: bool


def find_languages(items: list[Item], identifier: FastTextIdentifier) -> list[str]:
    """Return the language wanted for each reply: its row's, or else the one that most instructions are in."""
    unnamed = [item["question"] for item in items if not item["language"]]
    usual = ""
    if unnamed:
        # One short instruction is easily mistaken, and a whole file is not.
        ((usual, count),) = Counter(next(iter(identifier.scores(text))) for text in unnamed).most_common(1)
        if 3 * count < 2 * len(unnamed):
            raise UserError(
                f"Only {count:,} of {len(unnamed):,} instructions seem to be in {usual}, the commonest language. "
                "Name each row's in a column 'language'."
            )
    languages = [item["language"] or usual for item in items]
    identifier.check_languages(sorted(set(languages)))
    return languages


def build_instruction_config(items: list[Item], lid_model: str) -> dict[str, Any]:
    """Return the task's own settings, and fill in its items' languages."""
    identifier = None if lid_model == NO_LID else FastTextIdentifier.from_name(lid_model)
    languages = find_languages(items, identifier) if identifier else [item["language"] or "" for item in items]
    for item, language in zip(items, languages, strict=True):
        item["language"] = language
    metrics = REPLY_METRICS if identifier else [ENDED]
    return {
        "output_type": "generate_until",
        "description": "system",  # the field that the harness puts into the system's turn
        "doc_to_target": "language",
        "num_fewshot": 0,
        "generation_kwargs": {"until": [], "max_gen_toks": _REPLY_TOKENS},
        "process_results": partial(_score_reply, identifier),
        "metric_list": [{"metric": name, "aggregation": "mean", "higher_is_better": True} for name in metrics],
    }


def _score_reply(identifier: FastTextIdentifier | None, item: Item, replies: list[GeneratedText]) -> dict[str, float]:
    (reply,) = replies
    if identifier is None:
        return {ENDED: float(reply.ended)}
    in_language = any(map(str.isalpha, reply)) and next(iter(identifier.scores(reply))) == item["language"]
    return dict(zip(REPLY_METRICS, map(float, (in_language and reply.ended, in_language, reply.ended)), strict=True))
