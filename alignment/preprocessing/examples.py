"""An example, what makes one from a record, and the checks of turns that every method shares."""

import json
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar

import pyarrow

from llm_foundry.alignment.base_model import BaseModel
from llm_foundry.shared.chats.encoder import BadChat
from llm_foundry.shared.inputs.conversations import BadConversation, to_messages
from llm_foundry.shared.stages.fingerprint import settings_of
from llm_foundry.shared.tokens.dataset import TokenDataset

IDS = pyarrow.list_(pyarrow.int32())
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


@dataclass(frozen=True)
class Example:
    columns: dict[str, Any]
    prompt: Any
    """Examples that share it are held out together."""
    tokens: int
    truncated: bool = False


@dataclass
class Encoder(ABC):
    schema: ClassVar[pyarrow.Schema]
    base: BaseModel
    max_length: int
    truncates: bool

    def settings(self) -> dict[str, Any]:
        """Return all that an example depends on besides its record."""
        return settings_of(self, without=["base"]) | self.base.encoding()

    def check_store(self, store: TokenDataset) -> str | None:
        """Say why a token store cannot be trained on."""
        return "is a token store, which only sft.py takes"

    def documents(self, fields: Fields) -> list[Fields]:
        """Take a packed row apart."""
        return [fields]

    @abstractmethod
    def encode(self, fields: Fields) -> Example:
        """Raises `BadChat`."""

    def is_cut(self, length: int) -> bool:
        if length > self.max_length and not self.truncates:
            raise BadChat(
                "too_long",
                f"it has {length:,} tokens. Raise training.max_length from {self.max_length:,}, or give --overlong "
                "truncate",
            )
        return length > self.max_length


def lacking(fields: Fields, wanted: str) -> BadChat:
    return BadChat("wrong_fields", f"it needs {wanted}, and has {', '.join(list(fields)[:20]) or 'no field'}")


def as_turns(value: Any, role: str) -> Messages:
    """Take a list of messages, one message, or the text of one."""
    turns = [{"role": role, "content": value}] if isinstance(value, str) else value
    return conversation({"messages": [turns] if isinstance(turns, dict) else turns})


def conversation(fields: Fields) -> Messages:
    try:
        messages: Messages = to_messages(fields)["messages"]
    except BadConversation as problem:
        raise BadChat("wrong_roles" if "role '" in str(problem) else "wrong_fields", str(problem)) from None
    return messages


def with_system(messages: Messages, fields: Fields) -> Messages:
    system = fields.get("system")
    if isinstance(system, str) and system and messages[0]["role"] != "system":
        return [{"role": "system", "content": system}, *messages]
    return messages


def check_turns(messages: Messages) -> None:
    """Swapped or doubled roles would teach the model to speak as the user."""
    before = None
    for number, message in enumerate(messages, 1):
        if (role := message["role"]) not in _MAY_FOLLOW[before]:
            place = f"follows the {before}'s" if before else "comes first"
            raise BadChat("wrong_roles", f"message {number} is the {role}'s, and {place}")
        if role in ("user", "assistant") and not message["content"].strip() and not message.get("tool_calls"):
            raise BadChat("empty_turn", f"message {number}, the {role}'s, is empty")
        before = role


def first_question(messages: Messages) -> str:
    return str(next((message["content"] for message in messages if message["role"] == "user"), ""))


def template_fields(fields: Fields, messages: Messages) -> Fields:
    """Return what a chat template reads. A table keeps tools as JSON text."""
    found = {key: fields.get(key) for key in ("tools", "chat_template_kwargs")}
    try:
        found = {key: json.loads(value or "null") if isinstance(value, str) else value for key, value in found.items()}
    except (ValueError, RecursionError):
        raise BadChat("wrong_fields", "its tools or chat_template_kwargs are text that is not JSON") from None
    return found | {"messages": messages} | {key: fields[key] for key in fields.keys() & {"trace_id"}}
