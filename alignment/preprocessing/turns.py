"""Reading a record's conversation turns, with the checks that every method shares."""

import json
from typing import Any

from llm_foundry.shared.chats.encoder import BadChat
from llm_foundry.shared.inputs.conversations import BadConversation, to_messages

Fields = dict[str, Any]
Messages = list[dict[str, Any]]


_MAY_FOLLOW = {
    None: ("system", "developer", "user"),
    "system": ("system", "developer", "user"),
    "developer": ("system", "developer", "user"),
    "user": ("assistant",),
    "assistant": ("user", "tool"),
    "tool": ("tool", "assistant", "user"),
}


def fields_error(fields: Fields, wanted: str) -> BadChat:
    return BadChat("wrong_fields", f"it needs {wanted}, and has {', '.join(list(fields)[:20]) or 'no field'}")


def to_turns(value: Any, role: str) -> Messages:
    """Take a list of messages, one message, or the text of one."""
    listed = [{"role": role, "content": value}] if isinstance(value, str) else value
    return read_conversation({"messages": [listed] if isinstance(listed, dict) else listed})


def read_conversation(fields: Fields) -> Messages:
    try:
        messages: Messages = to_messages(fields)["messages"]
    except BadConversation as problem:
        raise BadChat("wrong_roles" if "role '" in str(problem) else "wrong_fields", str(problem)) from None
    return messages


def prepend_system(messages: Messages, fields: Fields) -> Messages:
    system = fields.get("system")
    if isinstance(system, str) and system and messages[0]["role"] != "system":
        return [{"role": "system", "content": system}, *messages]
    return messages


def check_turns(messages: Messages) -> None:
    """Refuse empty turns, and swapped or doubled roles, which would teach the model to speak as the user."""
    before = None
    for number, message in enumerate(messages, 1):
        if (role := message["role"]) not in _MAY_FOLLOW[before]:
            place = f"follows the {before}'s" if before else "comes first"
            raise BadChat("wrong_roles", f"message {number} is the {role}'s, and {place}")
        if role in ("user", "assistant") and not message["content"].strip() and not message.get("tool_calls"):
            raise BadChat("empty_turn", f"message {number}, the {role}'s, is empty")
        before = role


def get_first_question(messages: Messages) -> str:
    return str(next((message["content"] for message in messages if message["role"] == "user"), ""))


def get_template_fields(fields: Fields, messages: Messages) -> Fields:
    """Return what a chat template reads. A table keeps tools as JSON text."""
    found = {key: fields.get(key) for key in ("tools", "chat_template_kwargs")}
    try:
        found = {key: json.loads(value or "null") if isinstance(value, str) else value for key, value in found.items()}
    except (ValueError, RecursionError):
        raise BadChat("wrong_fields", "its tools or chat_template_kwargs are text that is not JSON") from None
    return found | {"messages": messages} | {key: fields[key] for key in fields.keys() & {"trace_id"}}
