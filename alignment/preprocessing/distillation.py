"""Distillation's examples: a conversation or a prompt, as each model's own tokenizer and template encode it.

--chat-template and `max_length` are the student's alone. A record beyond the teacher's context is `too_long` too.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow

from llm_foundry.alignment.distillation.matching import UNALIGNED, PairedExample, TokenMatcher
from llm_foundry.alignment.preprocessing.examples import IDS, EncodedExample, ExampleEncoder
from llm_foundry.alignment.preprocessing.prompts import PromptEncoder
from llm_foundry.shared.chats.encoder import EncodedChat
from llm_foundry.shared.inputs.conversations import (
    Fields,
    fields_error,
    get_first_question,
    is_conversation,
    read_conversation,
    refuse_pair,
)
from llm_foundry.shared.inputs.messages import is_trained
from llm_foundry.shared.stages.fingerprint import settings_of
from llm_foundry.shared.utils.errors import BadChat


def _get_settings(encoder: "PairedConversationEncoder | PairedPromptEncoder") -> dict[str, Any]:
    teacher = encoder.matcher.teacher
    theirs = teacher.encoding() | {"context": teacher.context}
    return settings_of(encoder, without=["base", "matcher"]) | encoder.base.encoding() | {"teacher": theirs}


@dataclass
class PairedConversationEncoder(ExampleEncoder):
    """Encodes a conversation for a student and its teacher, and aligns the tokens of its answers."""

    stored_name = "PairedConversations"
    schema = pyarrow.schema(dict.fromkeys(("input_ids", "teacher_ids", "positions", "teacher_positions"), IDS))
    matcher: TokenMatcher

    settings = _get_settings

    def read_chats(self, fields: Fields) -> list[Fields]:
        if not is_conversation(fields):
            raise fields_error(fields, "messages, or prompt and completion (or prompt alone, with --on-policy)")
        chat = read_conversation(fields, masks_prompt=True)
        refuse_pair(chat)
        return [self.add_template_options(chat)]

    def encode(self, fields: Fields) -> list[EncodedExample]:
        (chat,) = self.read_chats(fields)
        pairs = self._encode_for_both(chat)
        cut, question = self.check_length(max(len(own.ids) for own, _ in pairs)), get_first_question(chat["messages"])
        if not (examples := [example for pair in pairs if (example := self._align(*pair)).positions]):
            raise BadChat("answer_cut_off", f"training.max_length, {self.max_length:,}, cuts all of its answers off")
        return [EncodedExample(each._asdict(), question, len(each.input_ids), cut) for each in examples]

    def _encode_for_both(self, chat: Fields) -> list[tuple[EncodedChat, EncodedChat]]:
        encoders, messages = (self.base.chats, self.matcher.teacher.chats), chat["messages"]
        own, theirs = (encoder.encode(chat) for encoder in encoders)
        if len(own) == len(theirs) == 1:
            return [(own[0], theirs[0])]
        pairs = []  # a template rewrites earlier turns, so each answer is an example for both
        for number in (number for number, message in enumerate(messages) if number and is_trained(message)):
            history = [each | {"weight": 0} if is_trained(each) else each for each in messages[:number]]
            (first,), (second,) = (each.encode(chat | {"messages": [*history, messages[number]]}) for each in encoders)
            pairs.append((first, second))
        return pairs

    def _align(self, own: EncodedChat, theirs: EncodedChat) -> PairedExample:
        found: dict[int, int] = {}
        for answer, other in zip(_list_answers(own), _list_answers(theirs), strict=True):
            indexes = self.matcher.align(own.ids[answer], theirs.ids[other])
            for position, index in enumerate(indexes[: max(self.max_length - answer.start, 0)], answer.start):
                found[position] = UNALIGNED if index == UNALIGNED else other.start + index
        length, context = max([0, *found.values()]) + 1, self.matcher.teacher.context
        if context and length > context:
            raise BadChat("too_long", f"it has {length:,} of the teacher's tokens, whose context is {context:,}")
        ids = own.ids[: max(found, default=0) + 1]
        return PairedExample(ids, theirs.ids[:length], list(found), list(found.values()))


def _list_answers(chat: EncodedChat) -> list[slice]:
    edges = np.flatnonzero(np.diff(chat.trained, prepend=False, append=False))
    return [slice(start, end) for start, end in edges.reshape(-1, 2).tolist()]


@dataclass
class PairedPromptEncoder(PromptEncoder):
    """Encodes a prompt for a student and its teacher."""

    stored_name = "PairedPrompts"
    schema = pyarrow.schema({"prompt_ids": IDS, "teacher_prompt_ids": IDS})
    matcher: TokenMatcher

    settings = _get_settings

    def encode(self, fields: Fields) -> list[EncodedExample]:
        (example,), (chat,), teacher = super().encode(fields), self.read_chats(fields), self.matcher.teacher
        ids = teacher.chats.encode_prompt(chat)
        if teacher.context and len(ids) >= teacher.context:
            raise BadChat(
                "too_long", f"it has {len(ids):,} of the teacher's tokens, whose context is {teacher.context:,}"
            )
        columns = {"prompt_ids": example.columns["prompt_ids"], "teacher_prompt_ids": ids}
        return [EncodedExample(columns, example.prompt, example.tokens)]
