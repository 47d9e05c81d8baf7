"""The judge's prompt, in which users' text is quoted as data, and the verdict in its answer.

Prompts and replies stand between tags such as <quoted_reply_A>, in which verdicts and those tags are respelled. So a
reply cannot close its quote, and a judge that repeats it has given no verdict. A verdict is unreadable if words follow
it, if its clause has another, or if the judge was cut off. One inside the judge's reasoning does not count.
"""

import json
import re
from pathlib import Path

from llm_foundry.shared.generation.templates import find_placeholders
from llm_foundry.shared.inputs.messages import Messages
from llm_foundry.shared.utils.config import read_text
from llm_foundry.shared.utils.errors import UserError

DEFAULT_PROMPT = Path(__file__).parents[1] / "configs/judge-prompt.md"
PLACEHOLDERS = ("prompt", "reply_a", "reply_b")

VERDICT = re.compile(r"\[\[ ?([ABC]) ?\]\]")
_TAG_START = re.compile(r"<(?=[\s/]*quoted_)", re.IGNORECASE)
_CLAUSE_END = re.compile(r"[\n.:;!?。：；！？।؟]|[,，،]\W*\w")  # a comma alone is that of a list
_QUOTATION_MARK = re.compile(r"[\"'`“”‘’«»」]")


def read_judge_prompt(path: Path | None) -> str:
    template = read_text(path or DEFAULT_PROMPT).replace("\r\n", "\n").strip()
    lacking = [f"{{{name}}}" for name in PLACEHOLDERS if name not in find_placeholders(template)]
    if lacking := lacking + [mark for mark in ("[[A]]", "[[B]]") if mark not in template]:
        raise UserError(f"--judge-prompt {path} lacks {', '.join(lacking)}. Start from a copy of {DEFAULT_PROMPT}.")
    return template


def escape(text: str) -> str:
    """Respell verdicts and our tags. The change is visible, since a judge that quotes would drop an invisible one."""
    return _TAG_START.sub("‹", VERDICT.sub(r"⟦\1⟧", text))


def quote(name: str, text: str) -> str:
    return _enclose(name, escape(text))


def quote_prompt(messages: Messages) -> str:
    if [turn["role"] for turn in messages] == ["user"]:
        return quote("prompt", messages[0]["content"])
    return _enclose("prompt", "\n".join(quote(turn["role"], join_turns([turn])) for turn in messages))


def join_turns(messages: Messages) -> str:
    """Return what some turns say and which tools they call, without their reasoning."""
    parts = [part for turn in messages for part in (turn["content"], turn.get("tool_calls")) if part]
    return "\n\n".join(part if isinstance(part, str) else json.dumps(part, ensure_ascii=False) for part in parts)


def _enclose(name: str, text: str) -> str:
    return f"<quoted_{name}>\n{text}\n</quoted_{name}>"


def parse_verdict(answer: str, data: str = "") -> str | None:
    """Return A, B or C if the judge's answer ends with that verdict. `data` is the text that it may be quoting."""
    if not (marks := list(VERDICT.finditer(answer))):
        return None
    last, in_data = marks[-1], VERDICT.findall(data)
    after = answer[last.end() :]
    if any(map(str.isalnum, after)) or (last[1] in in_data and _QUOTATION_MARK.search(after)):
        return None
    if VERDICT.findall(answer[: last.end()].rpartition("\n")[2])[-3:] == ["A", "B", "C"]:  # it lists its choices
        return None
    if len(marks) > 1 and (before := marks[-2])[1] != last[1]:
        between = answer[before.end() : last.start()]
        is_quoted = before[1] in in_data and _QUOTATION_MARK.match(between)
        if not (is_quoted or _CLAUSE_END.search(between)):  # as in "[[A]] is better than [[B]]"
            return None
    return last[1]
