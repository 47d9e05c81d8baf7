"""Control tokens: finding them in a tokenizer, and keeping typed text from being encoded as them.

Special tokens do. So do tags such as <think>, which tokenizers add without that mark so that decoding keeps them. Other
added tokens, such as runs of spaces, words or Gemma's HTML tags, are ordinary vocabulary.
"""

import json
import re
import uuid
from collections.abc import Callable
from itertools import pairwise
from typing import Any

from llm_foundry.shared.chats.reasoning import RESPONSE_CLOSE, RESPONSE_OPEN
from llm_foundry.shared.models.tokenizer import load_backend

_KNOWN_TAG = re.compile(r"<[|｜]\S+[|｜]>|</?(think|answer|context|tools|tool_call|tool_response)>")
_ANY_TAG = re.compile(r"<\S+>|\[\S+\]")
_ASSISTANTS_OWN = re.compile(r"think|answer|call|arg_", re.IGNORECASE)
_UNTYPEABLE = uuid.uuid4().hex


def find_control_tags(tokenizer: Any, backend: str, template: str = "") -> list[str]:
    """Return the control tokens that `load_backend` would make from typed text.

    Those are the well-known tags, any that a chat template writes, and special tokens that the model itself can spell.
    """
    templates = f"{template}\n{tokenizer.chat_template}"

    def is_tag(number: int, token: Any) -> bool:
        if token.special:
            spelt = load_backend(backend).encode(token.content, add_special_tokens=False).ids
            return number in spelt and number != tokenizer.unk_token_id
        return bool(_KNOWN_TAG.fullmatch(name := token.content) or (_ANY_TAG.fullmatch(name) and name in templates))

    return [token.content for number, token in tokenizer.added_tokens_decoder.items() if is_tag(number, token)]


def is_reply_tag(tag: str) -> bool:
    """Tell the tags of reasoning, answers and tool calls, which a model itself writes in a reply."""
    return bool(_ASSISTANTS_OWN.search(tag))


def compile_alternatives(tokens: list[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(tokens, key=len, reverse=True))) or "(?!)")


def restore_trace_tags(messages: list[Any], shield: Callable[[str], str]) -> None:
    """Undo `shield` for the tags that an agent's recorder wrote: in the system prompt, and around each observation."""
    opening, closing = shield(RESPONSE_OPEN), shield(RESPONSE_CLOSE)
    if messages[0]["role"] == "system":
        messages[0]["content"] = messages[0]["content"].replace(opening, RESPONSE_OPEN).replace(closing, RESPONSE_CLOSE)
    for before, message in pairwise(messages):
        is_observation = (before["role"], message["role"]) == ("assistant", "user")
        if is_observation and (text := message["content"]).startswith(opening) and text.endswith(closing):
            message["content"] = RESPONSE_OPEN + text[len(opening) : -len(closing)] + RESPONSE_CLOSE


def hide_control_tags(backend: str, tags: list[str]) -> str:
    """Return a serialised tokenizer in which these tokens have names that no text holds. All ids stay as they are."""
    if not tags:
        return backend
    described, hidden = json.loads(backend), {tag: f"{_UNTYPEABLE}-{number}-" for number, tag in enumerate(tags)}
    for token in described["added_tokens"]:
        token["content"] = hidden.get(token["content"], token["content"])
    model = described["model"]  # which may have them among its own pieces too
    if model["type"] == "Unigram":
        model["vocab"] = [[hidden.get(piece, piece), score] for piece, score in model["vocab"]]
    else:
        model["vocab"] = {hidden.get(piece, piece): number for piece, number in model["vocab"].items()}
    if model["type"] == "BPE":
        model["merges"] = [pair for pair in model["merges"] if hidden.keys().isdisjoint([*pair, "".join(pair)])]
    return json.dumps(described, separators=(",", ":"))
