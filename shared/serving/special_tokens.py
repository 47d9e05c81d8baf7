"""Escaping of special tokens, so that a message's text cannot end or forge a turn when a server tokenizes it.

The chat API takes text alone, and servers read every special token in it. A word joiner (U+2060) inside the token makes
it ordinary text. Tags such as <think> and <answer> are left alone: a prompt that asks for them must spell them rightly.
"""

import json
import re

from llm_foundry.shared.chats.control_tokens import compile_alternatives, is_reply_tag, restore_trace_tags
from llm_foundry.shared.serving.protocol import Messages

_WELL_KNOWN = r"<[|｜][^\s|｜]{1,64}[|｜]>|</?tool_response>|<(?:start|end)_of_turn>|\[/?INST\]"


def _escape_token(token: str) -> str:
    return f"{token[0]}\u2060{token[1:]}"


class SpecialTokenEscaper:
    """Escapes a tokenizer's special tokens, and well-known ones, since an endpoint's tokenizer is seldom known."""

    def __init__(self, tokenizer: str | None) -> None:
        """`tokenizer` is the text of a tokenizer.json."""
        added = json.loads(tokenizer)["added_tokens"] if tokenizer else []
        special = [token["content"] for token in added if token["special"] and not is_reply_tag(token["content"])]
        self._pattern = re.compile(f"{compile_alternatives(special).pattern}|{_WELL_KNOWN}")

    def escape(self, messages: Messages, is_trace: bool) -> Messages:
        escaped = [turn | {"content": self._escape_text(turn["content"])} for turn in messages]
        if is_trace:
            restore_trace_tags(escaped, _escape_token)
        return escaped

    def _escape_text(self, text: str) -> str:
        return self._pattern.sub(lambda found: _escape_token(found[0]), text)
