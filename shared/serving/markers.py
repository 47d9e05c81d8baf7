"""Keeps a record's text from ending a turn or forging one, when a server tokenizes it.

The chat API takes text alone, and servers read every special token in it. A word joiner (U+2060) inside the token makes
it ordinary text. Tags such as <think> and <answer> are left alone: a prompt that asks for them must spell them rightly.
"""

import json
import re

from llm_foundry.shared.chats.control_tokens import compile_alternatives, is_reply_tag, restore_trace_tags
from llm_foundry.shared.serving.protocol import Messages

_WELL_KNOWN = r"<[|｜][^\s|｜]{1,64}[|｜]>|</?tool_response>|<(?:start|end)_of_turn>|\[/?INST\]"


def _shield(token: str) -> str:
    return f"{token[0]}\u2060{token[1:]}"


class Markers:
    def __init__(self, tokenizer: str | None) -> None:
        """`tokenizer` is serialised. That of an endpoint is seldom known."""
        added = json.loads(tokenizer)["added_tokens"] if tokenizer else []
        special = [token["content"] for token in added if token["special"] and not is_reply_tag(token["content"])]
        self._pattern = re.compile(f"{compile_alternatives(special).pattern}|{_WELL_KNOWN}")

    def as_text(self, messages: Messages, is_trace: bool) -> Messages:
        shielded = [turn | {"content": self._shielded(turn["content"])} for turn in messages]
        if is_trace:
            restore_trace_tags(shielded, _shield)
        return shielded

    def _shielded(self, text: str) -> str:
        return self._pattern.sub(lambda found: _shield(found[0]), text)
