"""Finds what a chat template would leave out of a conversation, since a template does that without a word.

A template may quote or trim a text, so the search is in a sample: a conversation of the same shape, whose texts are
distinct words. Few shapes occur, and each is rendered once.

A message's own `functions`, `function_calls` or `tools` count as left out too, unless the template reads them, as OLMo
3's and Phi-4-mini's do.
"""

from collections import defaultdict
from functools import lru_cache
from typing import Any

from llm_foundry.shared.chats.rendering import ChatTemplate, DroppedField
from llm_foundry.shared.inputs.messages import Message, Messages
from llm_foundry.shared.utils.errors import BadChat, UserError

_Shape = tuple[tuple[str, bool, int], ...]
"""Of each message: its role, whether it has content, and its number of tool calls."""

_QUESTION = ("user", True, 0)
_FILTER = "data/filters/conversations.py"
_WAYS_OUT = {
    "reasoning_content": f"first run {_FILTER} with --reasoning inline or --reasoning remove",
    "tools": f"first run {_FILTER} with --tools system, --tools inline or --tools drop",
    "tool_calls": f"first run {_FILTER} with --tools inline or --tools drop",
    "tool messages": f"first run {_FILTER} with --tools inline or --tools drop",
    "system messages": f"first run {_FILTER} with --remove-system",
    "tools in a message": "move them to the record's `tools`",
    "functions in a message": "move them to the record's `tools`",
    "function_calls in a message": "write them as `tool_calls`",
}
_OWN_KEYS = ("tools", "functions", "function_calls")  # of a message, which only OLMo's and Phi's templates read


def make_dropped_error(dropped: DroppedField) -> UserError:
    example = "" if str(dropped).endswith("in a message") else ", such as chatml"
    return UserError(
        f"The input has {dropped}, which the chat template would leave out. Give a --chat-template that has a place "
        f"for that{example}, or {_WAYS_OUT[str(dropped)]}."
    )


def check_fields(template: ChatTemplate, prompt: Messages, answers: Messages, has_tools: bool) -> None:
    """Raise `DroppedField` if a template has no place for a field, and `BadChat` if it lacks one only here."""
    if has_tools:
        _check_shape(template, (_QUESTION,), True, True)
    for shape in dict.fromkeys(map(_get_shape, answers)):
        _check_shape(template, (_QUESTION, shape), False, False)
    _check_shape(template, tuple(map(_get_shape, prompt)), False, True)
    for message in (*prompt, *answers):
        for key in filter(message.get, _OWN_KEYS):
            if not (has_tools and key != "function_calls") and not _reads_key(template, message["role"], key):
                raise DroppedField(f"{key} in a message")


@lru_cache(256)
def _reads_key(template: ChatTemplate, role: str, key: str) -> bool:
    question, message = {"role": "user", "content": "Sample"}, {"role": role, "content": "Sample", key: "SampleKey"}
    messages = {"user": [message], "assistant": [question, message]}.get(role, [message, question])
    return "SampleKey" in template.render(template.adapt(messages), {"tools": None})


def _get_shape(message: Message) -> tuple[str, bool, int]:
    return message["role"], bool(message["content"].strip()), len(message.get("tool_calls", ()))


@lru_cache(4096)
def _check_shape(template: ChatTemplate, shape: _Shape, has_tools: bool, is_prompt: bool) -> None:
    words: dict[str, list[str]] = defaultdict(list)

    def add_word(kind: str) -> str:
        words[kind].append(f"Sample{list(words).index(kind)}x{len(words[kind])}x")
        return words[kind][-1]

    def make_call() -> dict[str, Any]:
        return {"type": "function", "function": {"name": "sample", "arguments": {"key": add_word("tool_calls")}}}

    messages: Messages = []
    for role, has_content, calls in shape:
        kind = "text beside tool calls" if calls else f"{role.replace('developer', 'system')} messages"
        # Such a text may be a thought to the template, and so be gone once the model has answered.
        content = "" if not has_content else "Sample" if calls and is_prompt else add_word(kind)
        messages.append({"role": role, "content": content})
        messages[-1] |= {"tool_calls": [make_call() for _ in range(calls)]} if calls else {}
    tools = None
    if has_tools:
        parameters = {"type": "object", "properties": {"key": {"type": "string", "description": "A key."}}}
        function = {"name": add_word("tools"), "description": "A tool.", "parameters": parameters}
        tools = [{"type": "function", "function": function}]
    text = template.render(template.adapt(messages), {"tools": tools}, is_prompt)
    for kind, wanted in words.items():
        found = sum(word in text for word in wanted)
        if not found and kind in _WAYS_OUT:
            raise DroppedField(kind)
        if found < len(wanted):
            advice = f". {_FILTER} --tools inline writes calls as text" if "calls" in kind else ""
            raise BadChat("template_error", f"the template leaves out {'some of ' * bool(found)}its {kind}{advice}")
