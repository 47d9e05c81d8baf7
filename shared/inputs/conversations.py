"""Converts conversations from the shapes that data sets use to `messages` of `role` and `content`."""

import json
import re
from typing import Any

from llm_foundry.shared.inputs.rows import Row, UnparsedRow, normalize_key

_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant", "model": "assistant", "bot": "assistant", "observation": "tool"}
_ROLES = ("system", "developer", "user", "assistant", "tool")
_WITH_TURNS = ("messages", "conversations", "prompt", "completion", "chosen", "rejected")
_ROW_KEYS = (*_WITH_TURNS, "instruction", "input", "output", "history", "system", "margin", "tools")
_TURN_KEYS = ("role", "content", "from", "value")
_LIKE_TURNS = re.compile(r"""\s*\[\s*\{\s*["'](role|content|from|value)["']\s*:""", re.IGNORECASE)


class BadConversation(Exception):
    """The row looks like a conversation, and is none for the reason given."""


def normalize_keys(fields: dict[str, Any], known: tuple[str, ...] = _ROW_KEYS) -> dict[str, Any]:
    """Respell keys such as `Instruction`, as a spreadsheet's headings have them."""
    usual = {key: normalize_key(key) for key in fields if normalize_key(key) not in fields}
    return {usual[key] if usual.get(key) in known else key: value for key, value in fields.items()}


def parse_turn_cells(row: Row) -> Row:
    """Parse the cells of a table that hold turns as JSON, which must not be trained on as text."""
    line, cells = row
    if isinstance(cells, UnparsedRow):
        return row
    for name, cell in cells.items():
        if _LIKE_TURNS.match(cell) and normalize_key(name) in _WITH_TURNS:
            try:
                cells[name] = json.loads(cell)
            except (ValueError, RecursionError):
                return line, UnparsedRow(cell, f"the turns in '{name}' are not JSON (save the data as JSON lines)")
    return row


def is_conversation(fields: dict[str, Any], has_text: bool) -> bool:
    """Tell whether a row is a conversation. Beside a text, `messages` that are no list are just a column."""
    for key in ("messages", "conversations"):
        if fields.get(key) is not None:
            return isinstance(fields[key], list) or not has_text
    return all(isinstance(fields.get(key), str) for key in ("instruction", "output"))


def to_messages(fields: dict[str, Any]) -> dict[str, Any]:
    """Return a row's fields with `messages` first, in place of ShareGPT's or Alpaca's."""
    rest = dict(fields)
    if rest.get("messages") is not None:
        return {"messages": _check_turns(rest.pop("messages"))} | rest
    rest.pop("messages", None)
    if (turns := rest.pop("conversations", None)) is None:
        question = "\n\n".join(filter(None, (rest.pop("instruction"), str(rest.pop("input", None) or ""))))
        history = rest.pop("history", None) or []
        if not isinstance(history, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
            raise BadConversation("its history is not a list of questions with their answers")
        pairs = [*history, (question, rest.pop("output"))]
        turns = [{"role": role, "content": pair[n]} for pair in pairs for n, role in enumerate(("user", "assistant"))]
    messages = _check_turns(turns)
    if isinstance(rest.get("system"), str) and messages[0]["role"] != "system" and (system := rest.pop("system")):
        messages.insert(0, {"role": "system", "content": system})
    return {"messages": messages} | rest


def _check_turns(turns: Any) -> list[dict[str, Any]]:
    if not isinstance(turns, list) or not turns:
        raise BadConversation("its messages are not a list of turns")
    return [_message(turn, number) for number, turn in enumerate(turns, 1)]


def _message(turn: Any, number: int) -> dict[str, Any]:
    if not isinstance(turn, dict):
        raise BadConversation(f"message {number} has no role and content")
    turn = normalize_keys(turn, _TURN_KEYS)
    message = {key: value for key, value in turn.items() if value is not None}  # Parquet fills absent keys with null
    role = str(message.pop("role", None) or message.pop("from", "")).strip().lower()
    content = message.pop("content") if "content" in message else message.pop("value", None)
    if (role := _SHAREGPT_ROLES.get(role, role)) not in _ROLES:
        raise BadConversation(f"message {number} has the role '{role}', which is none of {', '.join(_ROLES)}")
    if isinstance(content, list) and all(isinstance(p, dict) and isinstance(p.get("text"), str) for p in content):
        content = "".join(part["text"] for part in content)
    if content is None and message.get("tool_calls"):
        content = ""
    if not isinstance(content, str):
        raise BadConversation(f"the content of message {number} is not text")
    return {"role": role, "content": content} | message
