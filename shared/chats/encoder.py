"""Encodes a conversation as the token ids that a model reads and writes when it generates, with a mask of the latter.

Answers share an example as long as each prompt continues the text before it, and the ids are then those of
transformers' apply_chat_template. Where a template rewrites earlier turns, an answer begins an example of its own.

A control token that a message spells out stays text. Only an assistant's reply may hold the tags of its own reasoning
and tool calls.

Only the template adds BOS. An answer whose first characters would share a token with its prompt begins an example too.
split.py and --holdout keep a conversation's examples together.
"""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer

from llm_foundry.shared.chats import control_tokens
from llm_foundry.shared.chats.control_tokens import compile_alternatives
from llm_foundry.shared.chats.dropped_fields import check_fields, make_dropped_error
from llm_foundry.shared.chats.rendering import ChatTemplate, Context, DroppedField
from llm_foundry.shared.chats.templates import get_template
from llm_foundry.shared.inputs.conversations import Fields, check_chat
from llm_foundry.shared.inputs.messages import Messages, is_trained
from llm_foundry.shared.models.tokenizer import build_backend, load_backend
from llm_foundry.shared.utils.errors import BadChat, UserError

# A lone surrogate, which no record can hold. It stands inside a marker that a message merely spells out.
_ESCAPE = "\udfff"

Spans = list[tuple[int, int]]


def _escape(token: str) -> str:
    return f"{token[0]}{_ESCAPE}{token[1:]}"


class EncodedChat(NamedTuple):
    """One example of a conversation."""

    ids: list[int]
    trained: NDArray[np.bool_]


@dataclass(frozen=True)
class ChatEncoder:
    """A tokenizer with its chat template. It encodes chats as `read_chat` gives them, or raises `BadChat`."""

    backend: str = field(repr=False)
    text_backend: str = field(repr=False)
    """For `load_backend`, to encode typed text. It differs from run to run, so it belongs in no fingerprint."""
    template: ChatTemplate
    tags: list[str] = field(repr=False)
    """The control tokens that only `text_backend` keeps out of typed text."""
    stop_tokens: tuple[str, ...] = ()
    """The token that ends an answer, and any other that ends a tool call."""
    refusal: str | None = None
    """Why this template can encode no conversation. It matters only once there is one."""

    @classmethod
    def of(cls, tokenizer: Any, backend: str, template: str | None, trust_tags: bool = False) -> "ChatEncoder":
        """With `trust_tags`, only special tokens stay text."""
        source = template or get_template(tokenizer)
        special = [token.content for token in tokenizer.added_tokens_decoder.values() if token.special]
        named = {name: token for name, token in tokenizer.special_tokens_map.items() if isinstance(token, str)}
        tags = control_tokens.find_control_tags(tokenizer, backend, source)
        hidden = [] if trust_tags else tags
        chat_template = ChatTemplate(source, named, special, special + tags)
        return cls(backend, control_tokens.hide_control_tags(backend, hidden), chat_template, hidden)

    @cached_property
    def probed(self) -> "ChatEncoder":
        """Return this encoder with the template's stop tokens, or with its refusal."""
        if not self.template.source:
            return replace(self, refusal="The tokenizer has no chat template")
        try:
            return replace(self, stop_tokens=tuple(self.template.find_stop_tokens()))
        except BadChat as problem:
            return replace(self, refusal=f"The chat template cannot be trained on: {problem.args[1]}")

    @property
    def terminator(self) -> str:
        return self.stop_tokens[0] if self.stop_tokens else ""

    # Conversations

    def encode(self, chat: Fields) -> list[EncodedChat]:
        """Return the examples in which each answer is trained on once."""
        check_chat(chat)
        messages, context = self._prepare(chat)
        numbers = [number for number, message in enumerate(messages) if number and is_trained(message)]
        if not numbers:
            is_marked = any(message.get("weight") == 0 for message in messages)
            marked = "its answers are marked as not to be learnt, as by a weight of 0 or a label of false"
            raise BadChat("no_answer", marked if is_marked else "it has no answer")
        texts: list[tuple[str, Spans]] = []
        with self._checking_fields(chat, numbers):
            for number in numbers:
                prompt, completion = self.template.split_answer(messages[:number], messages[number], context)
                spans = texts.pop()[1] if texts and prompt.startswith(texts[-1][0]) else []
                texts.append((prompt + completion, [*spans, (len(prompt), len(prompt + completion))]))
        whole = self.template.render(messages, self.template.choose_mode([messages[numbers[-1]]], context))
        if whole.startswith(texts[-1][0]):
            texts[-1] = whole, texts[-1][1]
        return [example for text, spans in texts for example in self._encode_answers(text, spans)]

    def encode_prompt(self, chat: Fields) -> list[int]:
        """Return the ids after which a model answers."""
        with self._checking_fields(chat, []):
            return self._tokenize(self.template.render(*self._prepare(chat), prompt=True))[0]

    def encode_continuation(self, text: str) -> list[int]:
        """Return the ids of a text that a model wrote after a prompt."""
        return self._tokenize(text, continues=True)[0]

    def encode_whole(self, chat: Fields, most_characters: int | None = None) -> list[int]:
        """Return the ids of apply_chat_template, which a model reads that scores a conversation."""
        return self._tokenize(self.template.render(*self._prepare(chat))[:most_characters])[0]

    def check_whole(self, chat: Fields) -> None:
        """Check that `encode_whole` keeps all of a conversation that ends in an answer."""
        check_chat(chat)
        (*history, answer), context = self._prepare(chat)
        with self._checking_fields(chat, [len(history)]):
            text = self.template.render([*history, answer], context)
            if self.template.find_dropped_reasoning(history, answer, context, text):
                raise DroppedField("reasoning_content")

    def has_typed_tags(self, typed: str | Fields) -> bool:
        """Tell whether a text or a conversation spells out a tag that stays text."""
        if isinstance(typed, dict):
            others = [typed.get("tools"), typed.get("chat_template_kwargs")]
            typed = str([self._escape_messages(typed["messages"], typed), self._escape_all(others)])
            return any(repr(_escape(tag))[1:-1] in typed for tag in self.tags)
        return bool(self.tags and self._tag.search(typed))

    def _prepare(self, chat: Fields) -> tuple[Messages, Context]:
        if self.refusal:
            raise UserError(f"{self.refusal}. Give --chat-template.")
        context = self._escape_all(chat.get("chat_template_kwargs", {}) | {"tools": chat.get("tools")})
        return self._escape_messages(self.template.adapt(chat["messages"]), chat), context

    @contextmanager
    def _checking_fields(self, chat: Fields, numbers: list[int]) -> Iterator[None]:
        """Stop the run if the template has no place for a field of these answers, or of the last one's prompt."""
        messages = chat["messages"]
        prompt, answers = messages[: numbers[-1]] if numbers else messages, [messages[number] for number in numbers]
        try:
            check_fields(self.template, prompt, answers, bool(chat.get("tools")))
            yield
        except DroppedField as dropped:
            raise make_dropped_error(dropped) from None

    # Typed control tokens

    @cached_property
    def _control(self) -> re.Pattern[str]:
        return compile_alternatives(self.template.special_tokens + self.tags)

    @cached_property
    def _tag(self) -> re.Pattern[str]:
        return compile_alternatives(self.tags)

    @cached_property
    def _not_in_replies(self) -> re.Pattern[str]:
        others = [tag for tag in self.tags if not control_tokens.is_reply_tag(tag)]
        return compile_alternatives(self.template.special_tokens + others)

    def _escape_messages(self, given: Messages, chat: Fields) -> Messages:
        messages: Messages = self._escape_all(given)
        for typed, message in zip(given, messages, strict=True):
            if typed["role"] == "assistant":
                message["content"] = self._not_in_replies.sub(lambda found: _escape(found[0]), typed["content"])
        if chat.get("trace_id") is not None:
            control_tokens.restore_trace_tags(messages, _escape)
        return messages

    def _escape_all(self, value: Any) -> Any:
        if isinstance(value, str):
            return self._control.sub(lambda found: _escape(found[0]), value)
        if isinstance(value, dict):
            return {self._escape_all(key): self._escape_all(item) for key, item in value.items()}
        return [self._escape_all(item) for item in value] if isinstance(value, list) else value

    # Ids

    @cached_property
    def _with_markers(self) -> Any:
        return Tokenizer.from_str(self.backend)

    @cached_property
    def _after_marker(self) -> Any:
        """Some tokenizers put a space before the start of a text, and this is not its start."""
        return build_backend(self.text_backend.replace('"prepend_scheme":"first"', '"prepend_scheme":"never"'))

    @cached_property
    def _after_prompt(self) -> Any:
        """Others put one before every text that they get, and this goes on in the middle of one."""
        backend = re.sub(r'"prepend_scheme":"\w+"', '"prepend_scheme":"never"', self.text_backend)
        backend = backend.replace('"add_prefix_space":true', '"add_prefix_space":false')
        return build_backend(backend.replace('{"type":"Prepend","prepend":"▁"}', '{"type":"Prepend","prepend":""}'))

    @cached_property
    def _control_ids(self) -> frozenset[int]:
        return frozenset(map(self._with_markers.token_to_id, self.template.control_tokens))

    def _encode_answers(self, text: str, spans: Spans) -> Iterator[EncodedChat]:
        """An answer that would share a token with its prompt gets an example of its own, with the prompt's own ids."""
        ids, offsets = self._tokenize(text)
        starts, ends = np.array(offsets, int).reshape(-1, 2).T
        trained = np.zeros(len(ids), bool)
        for start, end in spans:
            # No token reaches across a control token, so a prompt's ids can differ only after its last one.
            before = range(ends.searchsorted(start, "right") - 1, 0, -1)
            anchor = next((place for place in before if ids[place] in self._control_ids), 0)
            tail = self._tokenize(text[starts[anchor] if anchor else 0 : start])[0]
            if ids[anchor : anchor + len(tail)] == tail:
                trained[anchor + len(tail) : starts.searchsorted(end)] = True
            else:
                prompt, answer = self._tokenize(text[:start])[0], self._tokenize(text[start:end], continues=True)[0]
                yield EncodedChat(prompt + answer, np.arange(len(prompt + answer)) >= len(prompt))
        if trained.any():
            yield EncodedChat(ids, trained)

    def _tokenize(self, text: str, continues: bool = False) -> tuple[list[int], Spans]:
        """The template has written any BOS, so the tokenizer adds none."""
        if _ESCAPE not in text and not continues:
            encoding = self._with_markers.encode(text, add_special_tokens=False)
            return encoding.ids, encoding.offsets
        ids: list[int] = []
        offsets: Spans = []
        start = 0
        for marker in [*self._control.finditer(text), None]:
            between = text[start : marker.start() if marker else None]
            places = [start + place for place, char in enumerate(between + " ") if char != _ESCAPE]
            backend = self._after_marker if start else self._after_prompt if continues else None
            backend = backend or load_backend(self.text_backend)
            encoding = backend.encode(between.replace(_ESCAPE, ""), add_special_tokens=False)
            ids += encoding.ids
            offsets += [(places[first], places[last]) for first, last in encoding.offsets]
            if marker:
                ids.append(self._with_markers.token_to_id(marker[0]))
                offsets.append(marker.span())
                start = marker.end()
        return ids, offsets
