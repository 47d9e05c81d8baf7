"""Preference pairs, for DPO and for reward models. A pair that a cut leaves nothing to learn from is rejected.

With --plain, each side is appended to the prompt as it is, and followed by EOS. Otherwise both follow one prompt, with
thinking on if either has reasoning. A reward model reads a whole conversation, so it gets the ids of
apply_chat_template.
"""

import os
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import pyarrow

from llm_foundry.alignment.preprocessing.examples import IDS, EncodedExample, ExampleEncoder
from llm_foundry.shared.inputs.conversations import (
    SIDES,
    Fields,
    count_common_prefix,
    fields_error,
    get_first_question,
    list_chats,
    read_pair,
)
from llm_foundry.shared.inputs.messages import mask_answers
from llm_foundry.shared.inputs.records import to_number
from llm_foundry.shared.models.tokenizer import load_backend
from llm_foundry.shared.utils.errors import BadChat


@dataclass(frozen=True)
class EncodedPair:
    """The ids of a chosen and a rejected answer."""

    sides: list[list[int]]
    """Each with its prompt."""
    prompt_length: int
    prompt: str
    truncated: bool


@dataclass
class PairEncoder(ExampleEncoder):
    """The checks and encoding that all preference pairs share."""

    plain: bool

    def encode_pair(self, fields: Fields, whole: bool) -> EncodedPair:
        """Encode both sides. `whole` keeps what the template writes after the last answer's terminator."""
        if fields.get("chosen") is not None and fields["chosen"] == fields.get("rejected"):
            raise BadChat("identical", "chosen and rejected are the same")
        prompt, prompt_ids, sides = self._as_text(fields) if self.plain else self._as_chat(fields, whole)
        if sides[0] == sides[1]:
            raise BadChat("identical", "chosen and rejected give the same tokens")
        start, most = count_common_prefix(prompt_ids, *sides), self.max_length
        cut = self.check_length(max(map(len, sides)))
        if start >= most:
            raise BadChat("answer_cut_off", f"its prompt alone fills training.max_length, {most:,}")
        if sides[0][:most] == sides[1][:most]:
            raise BadChat("difference_cut_off", f"its answers differ only beyond training.max_length, {most:,}")
        return EncodedPair([side[:most] for side in sides], start, prompt, cut)

    def read_chats(self, fields: Fields) -> list[Fields]:
        return [] if self.plain else list_chats(self.add_template_options(read_pair(fields)), masks_prompt=False)

    def _as_chat(self, fields: Fields, whole: bool) -> tuple[str, list[int], list[list[int]]]:
        pair, chats = self.add_template_options(read_pair(fields)), self.base.chats
        if any(pair[side][place]["role"] != "assistant" for side in SIDES for place in (0, -1)):
            raise BadChat("wrong_roles", "chosen and rejected must each begin and end with the assistant's turn")
        answers = [{key: value for key, value in pair[side][-1].items() if key != "weight"} for side in SIDES]
        if not whole:  # both answers must follow the same prompt
            pair["chat_template_kwargs"] = chats.template.choose_mode(answers, pair["chat_template_kwargs"])
        sides = []
        for chat, answer in zip(list_chats(pair), answers, strict=True):
            chat["messages"] = [*mask_answers(chat["messages"][:-1]), answer]
            if whole:
                chats.check_whole(chat)
                sides.append(chats.encode_whole(chat))
            else:
                ((ids, trained),) = chats.encode(chat)
                sides.append(ids[: trained.nonzero()[0][-1] + 1])
        return get_first_question(pair["prompt"]), chats.encode_prompt(pair | {"messages": pair["prompt"]}), sides

    def _as_text(self, fields: Fields) -> tuple[str, list[int], list[list[int]]]:
        if any(fields.get(side) is None for side in SIDES):
            raise fields_error(fields, "chosen and rejected")
        prompt, texts = fields.get("prompt") or "", [fields[side] for side in SIDES]
        if not all(isinstance(text, str) for text in (prompt, *texts)):
            raise BadChat("wrong_fields", "it is a conversation, and --plain is for text")
        if prompt:
            texts = [prompt + text for text in texts]
        else:
            shared = os.path.commonprefix(texts)  # noqa: RUF071 - by characters is what is meant
            prompt = shared[: max(shared.rfind(" "), shared.rfind("\n"), 0)] or shared
        if not all(text[len(prompt) :].strip() for text in texts):
            raise BadChat("empty_turn", "one of its answers is empty")
        plain = PlainTextEncoder(self.base.tokenizer, self.base.chats.text_backend)
        return prompt, plain.ids(prompt)[:-1], [plain.ids(text) for text in texts]


@dataclass
class PlainTextEncoder:
    """Encodes text without a chat template."""

    tokenizer: Any
    backend: str

    def ids(self, text: str) -> list[int]:
        """Encode as the tokenizer does, and end with exactly one EOS. A control token that is spelt out stays text."""
        ids: list[int] = load_backend(self.backend).encode(text).ids
        return ids if ids[-1:] == [self._end] else [*ids, self._end]

    @cached_property
    def _end(self) -> int:
        return int(self.tokenizer.convert_tokens_to_ids(self.tokenizer.eos_token or self.tokenizer.sep_token))


class DpoPairEncoder(PairEncoder):
    """Encodes a pair as a prompt and two answers."""

    stored_name = "DpoPairs"
    schema = pyarrow.schema({"prompt_ids": IDS, "chosen_ids": IDS, "rejected_ids": IDS})

    def encode(self, fields: Fields) -> list[EncodedExample]:
        pair = self.encode_pair(fields, whole=False)
        if not (start := pair.prompt_length):
            raise BadChat("no_prompt", "it has no prompt, and chosen and rejected begin differently")
        chosen, rejected = pair.sides
        columns = {"prompt_ids": chosen[:start], "chosen_ids": chosen[start:], "rejected_ids": rejected[start:]}
        return [EncodedExample(columns, pair.prompt, len(chosen) + len(rejected), pair.truncated)]


class RewardPairEncoder(PairEncoder):
    """Encodes a pair as two whole conversations and a margin."""

    stored_name = "RewardPairs"
    schema = pyarrow.schema({"chosen_ids": IDS, "rejected_ids": IDS, "margin": pyarrow.float32()})

    def encode(self, fields: Fields) -> list[EncodedExample]:
        pair = self.encode_pair(fields, whole=True)
        if (margin := to_number(fields.get("margin") or 0)) is None:
            raise BadChat("wrong_fields", "its margin is no number")
        chosen, rejected = pair.sides
        columns = {"chosen_ids": chosen, "rejected_ids": rejected, "margin": margin}
        return [EncodedExample(columns, pair.prompt or chosen, len(chosen) + len(rejected), pair.truncated)]
