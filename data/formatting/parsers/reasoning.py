"""Make a conversation's reasoning its text, and drop one without any. Config: {"tag": "think"}."""

from typing import Any

from llm_foundry.shared.inputs.conversations import BadConversation, is_conversation, normalize_keys, to_messages
from llm_foundry.shared.utils.logs import log

_FIELDS = ("reasoning_content", "reasoning", "thinking")


def validate(config: dict[str, Any]) -> None:
    if config.keys() - {"tag"} or not str(config.get("tag", "think")).isidentifier():
        raise ValueError("it takes a 'tag', such as think, without the brackets")


def parse(row: dict[str, Any], config: dict[str, Any]) -> dict[str, Any] | None:
    if not is_conversation(row := normalize_keys(row), has_text=False):
        raise ValueError(f"it has no messages, but: {', '.join(row)}")
    try:
        fields = to_messages(row)
    except BadConversation as problem:
        log.warning(f"Record {row.get('id', 'without an id')} is dropped: {problem}.")
        return None
    answers = [(n, message) for n, message in enumerate(fields.pop("messages")) if message["role"] == "assistant"]
    thoughts = {n: thought for n, message in answers if (thought := _thought(message, config.get("tag", "think")))}
    return fields | {"text": "\n\n".join(thoughts.values()), "turns": list(thoughts)} if thoughts else None


def _thought(message: dict[str, Any], tag: str) -> str:
    for name in _FIELDS:
        if isinstance(message.get(name), str) and message[name].strip():
            return str(message[name].strip())
    # The opening tag may be missing, since some templates put it into the prompt. An unclosed thought was cut off.
    thought, closed, _ = message["content"].partition(f"</{tag}>")
    before, opened, inside = thought.partition(f"<{tag}>")
    if not closed or (opened and before.strip()):  # there, an answer merely speaks of the tags
        return ""
    return str(inside if opened else before).strip()
