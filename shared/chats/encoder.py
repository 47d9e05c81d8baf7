"""Encodes a conversation as token ids, with a mask of the assistant's tokens.

The ids are those of transformers' apply_chat_template, except that a control token which a message spells out stays
text. Only an assistant's reply may hold the tags of its own reasoning and tool calls.

Where a template has generation blocks, they mark the assistant's text. For any other, a turn starts where the
template's own prompt for it ends. Either way it ends with the special token that the template puts after an answer.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import compress
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer

from llm_foundry.shared.chats import control_tokens
from llm_foundry.shared.chats.control_tokens import compile_alternatives
from llm_foundry.shared.chats.templates import get_template
from llm_foundry.shared.models.tokenizer import load_backend
from llm_foundry.shared.utils.errors import UserError, first_line

# A lone surrogate, which no record can hold. It stands inside a marker that a message merely spells out.
_ESCAPE = "\udfff"
_PROBE = [{"role": "user", "content": "First question"}, {"role": "assistant", "content": "First answer"}]

Spans = list[tuple[int, int]]


def _escape(token: str) -> str:
    return f"{token[0]}{_ESCAPE}{token[1:]}"


class BadChat(Exception):
    """A conversation cannot be encoded. The arguments are the reason to count, and what happened."""


@dataclass(frozen=True)
class ChatEncoder:
    """A tokenizer with its chat template, which encodes conversations."""

    backend: str = field(repr=False)
    text_backend: str = field(repr=False)
    """For `load_backend`, to encode typed text. It differs from run to run, so it belongs in no fingerprint."""
    template: str = field(repr=False)
    named_tokens: dict[str, str]
    """Such as bos_token, for the template."""
    markers: list[str] = field(repr=False)
    """The special tokens."""
    tags: list[str] = field(repr=False)
    """The control tokens that only `text_backend` keeps out of typed text."""
    terminator: str = ""
    refusal: str | None = None
    """Why this template can encode no conversation. It matters only once there is one."""

    @classmethod
    def of(cls, tokenizer: Any, backend: str, template: str | None, trust_tags: bool = False) -> "ChatEncoder":
        """With `trust_tags`, only special tokens stay text."""
        template = template or get_template(tokenizer)
        markers = [token.content for token in tokenizer.added_tokens_decoder.values() if token.special]
        named = {name: token for name, token in tokenizer.special_tokens_map.items() if isinstance(token, str)}
        tags = [] if trust_tags else control_tokens.find_control_tags(tokenizer, backend, template)
        return cls(backend, control_tokens.hide_control_tags(backend, tags), template, named, markers, tags)

    @cached_property
    def probed(self) -> "ChatEncoder":
        """Return this encoder with the template's terminator, or with its refusal."""
        if not self.template:
            return replace(self, refusal="The tokenizer has no chat template")
        try:
            text, _ = self._render(_PROBE, {})
            after = text.partition(_PROBE[1]["content"])[2]
            if not (marker := compile_alternatives(self.markers).search(after)) or after[: marker.start()].strip():
                raise BadChat("", "it ends an answer with no special token, so a model would not learn to stop")
            tried = replace(self, terminator=marker[0])
            tried._spans(_PROBE, {})
        except BadChat as problem:
            return replace(self, refusal=f"The chat template cannot be trained on: {problem.args[1]}")
        return tried

    @cached_property
    def _control(self) -> re.Pattern[str]:
        return compile_alternatives(self.markers + self.tags)

    @cached_property
    def _tag(self) -> re.Pattern[str]:
        return compile_alternatives(self.tags)

    @cached_property
    def _not_in_replies(self) -> re.Pattern[str]:
        return compile_alternatives(self.markers + [tag for tag in self.tags if not control_tokens.is_reply_tag(tag)])

    @cached_property
    def _with_markers(self) -> Any:
        return Tokenizer.from_str(self.backend)

    @cached_property
    def _after_marker(self) -> Any:
        """Some tokenizers put a space before the start of a text, and this is not its start."""
        backend = Tokenizer.from_str(self.text_backend.replace('"prepend_scheme":"first"', '"prepend_scheme":"never"'))
        backend.encode_special_tokens = True
        return backend

    def encode(self, fields: dict[str, Any]) -> tuple[list[int], NDArray[np.bool_]]:
        """Raises `BadChat`."""
        text, spans = self._spans(self._messages(fields), self._context(fields))
        ids, offsets = self._tokens(text)
        starts, ends = np.array(offsets, int).reshape(-1, 2).T
        trained = np.zeros(len(ids), bool)
        for start, end in spans:
            # A tokenizer that trims offsets gives a run of spaces no width.
            trained |= (starts < end) & ((ends > start) | ((starts == ends) & (starts > start)))
        if not trained[1:].any():
            raise BadChat("no_answer", "it has no assistant turn to train on")
        return ids, trained

    def prompt(self, fields: dict[str, Any]) -> list[int]:
        """Return the ids after which a model answers. Raises `BadChat`."""
        text, _ = self._render(self._messages(fields), self._context(fields), prompt=True)
        return self._tokens(text)[0]

    def has_typed_tags(self, typed: str | dict[str, Any]) -> bool:
        """Tell whether a text or a conversation spells out a tag that stays text."""
        if isinstance(typed, dict):
            others = [typed.get("tools"), typed.get("chat_template_kwargs")]
            typed = str([self._messages(typed), self._escape_all(others)])
            return any(repr(_escape(tag))[1:-1] in typed for tag in self.tags)
        return bool(self._tag.search(typed))

    def _messages(self, fields: dict[str, Any]) -> list[Any]:
        messages: list[Any] = self._escape_all(fields["messages"])
        for given, message in zip(fields["messages"], messages, strict=True):
            if given["role"] == "assistant" and isinstance(reply := given.get("content"), str):
                message["content"] = self._not_in_replies.sub(lambda found: _escape(found[0]), reply)
        if fields.get("trace_id") is not None:
            control_tokens.restore_trace_tags(messages, _escape)
        return messages

    def _context(self, fields: dict[str, Any]) -> Any:
        if self.refusal:
            raise UserError(f"{self.refusal}. Give --chat-template.")
        extra = fields.get("chat_template_kwargs")
        return self._escape_all((extra if isinstance(extra, dict) else {}) | {"tools": fields.get("tools") or None})

    def _escape_all(self, value: Any) -> Any:
        if isinstance(value, str):
            return self._control.sub(lambda found: _escape(found[0]), value)
        if isinstance(value, dict):
            return {self._escape_all(key): self._escape_all(item) for key, item in value.items()}
        return [self._escape_all(item) for item in value] if isinstance(value, list) else value

    def _render(self, messages: list[Any], context: dict[str, Any], prompt: bool = False) -> tuple[str, Spans]:
        from transformers.utils.chat_template_utils import render_jinja_template

        settings = {"chat_template": self.template, "add_generation_prompt": prompt}
        settings["return_assistant_tokens_mask"] = bool(re.search(r"\{%-?\s*generation\s*-?%\}", self.template))
        try:
            (text,), spans = render_jinja_template([messages], **self.named_tokens | context | settings)
        except Exception as error:  # a template is a program, and may raise anything
            raise BadChat("template_error", first_line(error)) from None
        return text, spans[0] if spans else []

    def _spans(self, messages: list[Any], context: dict[str, Any]) -> tuple[str, Spans]:
        text, marked = self._render(messages, context)
        if any(self._drops_calls(text, messages, number, context) for number in range(len(messages))):
            raise BadChat("template_error", "the template leaves tool calls out")
        spans = [(start, self._through_terminator(text, start, end)) for start, end in marked]
        spans = spans or list(self._found_spans(text, messages, context))
        wanted = [message.get("weight") != 0 for message in messages if message["role"] == "assistant"]
        if all(wanted):
            return text, spans
        if len(wanted) != len(spans):
            raise BadChat("unclear_turns", "an answer has weight 0, and the template does not mark each answer once")
        return text, list(compress(spans, wanted))

    def _drops_calls(self, text: str, messages: list[Any], number: int, context: dict[str, Any]) -> bool:
        if not messages[number].get("tool_calls"):
            return False
        without = {key: value for key, value in messages[number].items() if key != "tool_calls"}
        try:
            return self._render([*messages[:number], without, *messages[number + 1 :]], context)[0] == text
        except BadChat:  # the template insists on them
            return False

    def _through_terminator(self, text: str, start: int, end: int) -> int:
        """Generation blocks often stop short of the terminator, or take the newline after it."""
        if (inside := text[start:end].rstrip()).endswith(self.terminator):
            return start + len(inside)
        following = re.compile(rf"\s*{re.escape(self.terminator)}").match(text, end)
        if not following and not any(map(inside.endswith, self.markers)):
            raise BadChat("unclear_turns", "an answer has no terminator")
        return following.end() if following else end

    def _found_spans(self, text: str, messages: list[Any], context: dict[str, Any]) -> Iterator[tuple[int, int]]:
        for number, message in enumerate(messages):
            if message["role"] != "assistant":
                continue
            prompt, _ = self._render(messages[:number], context, prompt=True)
            if not text.startswith(prompt):
                raise BadChat("unclear_turns", "the prompt for an answer is not how the whole conversation begins")
            content = message["content"].strip()
            place = text.find(content, len(prompt))
            end = text.find(self.terminator, place + len(content)) + len(self.terminator)
            if place < 0 or not place < end <= len(self._render(messages[: number + 1], context)[0]):
                raise BadChat("unclear_turns", "an answer or its terminator is missing from the whole conversation")
            if self.terminator in text[len(prompt) : place] or "".join(text[len(prompt) : place].split()).endswith(
                ("assistant", "assistant:")
            ):
                raise BadChat("unclear_turns", "the template gives no prompt that ends where an answer starts")
            yield len(prompt), end

    def _tokens(self, text: str) -> tuple[list[int], Spans]:
        """The template has written any BOS, so the tokenizer adds none."""
        if _ESCAPE not in text:
            encoding = self._with_markers.encode(text, add_special_tokens=False)
            return encoding.ids, encoding.offsets
        ids: list[int] = []
        offsets: Spans = []
        start = 0
        for marker in [*self._control.finditer(text), None]:
            between = text[start : marker.start() if marker else None]
            places = [start + place for place, char in enumerate(between + " ") if char != _ESCAPE]
            backend = self._after_marker if start else load_backend(self.text_backend)
            encoding = backend.encode(between.replace(_ESCAPE, ""), add_special_tokens=False)
            ids += encoding.ids
            offsets += [(places[first], places[last]) for first, last in encoding.offsets]
            if marker:
                ids.append(self._with_markers.token_to_id(marker[0]))
                offsets.append(marker.span())
                start = marker.end()
        return ids, offsets
