"""Preference pairs, for DPO and for reward models. A pair that a cut leaves nothing to learn from is rejected."""

import os
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import pyarrow

from llm_foundry.alignment.preprocessing import turns
from llm_foundry.alignment.preprocessing.examples import IDS, EncodedExample, ExampleEncoder
from llm_foundry.alignment.preprocessing.turns import Fields, Messages
from llm_foundry.shared.chats.encoder import BadChat
from llm_foundry.shared.inputs.records import to_number
from llm_foundry.shared.models.tokenizer import load_backend

SIDES = ("chosen", "rejected")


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
        if any(fields.get(side) is None for side in SIDES):
            raise turns.fields_error(fields, "chosen and rejected")
        if fields["chosen"] == fields["rejected"]:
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

    def _as_chat(self, fields: Fields, whole: bool) -> tuple[str, list[int], list[list[int]]]:
        prompt, answers = _split_turns(fields)
        sides = []
        for answer in answers:
            turns.check_turns(prompt + answer)
            if not answer or answer[0]["role"] != "assistant" or answer[-1]["role"] != "assistant":
                raise BadChat("wrong_roles", "chosen and rejected must each begin and end with the assistant's turn")
            ids, trained = self.base.chats.encode(turns.get_template_fields(fields, prompt + answer))
            sides.append(ids if whole else ids[: trained.nonzero()[0][-1] + 1])
        prompt_ids = self.base.chats.prompt(turns.get_template_fields(fields, prompt))
        return turns.get_first_question(prompt), prompt_ids, sides

    def _as_text(self, fields: Fields) -> tuple[str, list[int], list[list[int]]]:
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

    def encode(self, fields: Fields) -> EncodedExample:
        pair = self.encode_pair(fields, whole=False)
        if not (start := pair.prompt_length):
            raise BadChat("no_prompt", "it has no prompt, and chosen and rejected begin differently")
        chosen, rejected = pair.sides
        columns = {"prompt_ids": chosen[:start], "chosen_ids": chosen[start:], "rejected_ids": rejected[start:]}
        return EncodedExample(columns, pair.prompt, len(chosen) + len(rejected), pair.truncated)


class RewardPairEncoder(PairEncoder):
    """Encodes a pair as two whole conversations and a margin."""

    stored_name = "RewardPairs"
    schema = pyarrow.schema({"chosen_ids": IDS, "rejected_ids": IDS, "margin": pyarrow.float32()})

    def encode(self, fields: Fields) -> EncodedExample:
        pair = self.encode_pair(fields, whole=True)
        if (margin := to_number(fields.get("margin") or 0)) is None:
            raise BadChat("wrong_fields", "its margin is no number")
        chosen, rejected = pair.sides
        columns = {"chosen_ids": chosen, "rejected_ids": rejected, "margin": margin}
        return EncodedExample(columns, pair.prompt or chosen, len(chosen) + len(rejected), pair.truncated)


def count_common_prefix(*rows: list[Any]) -> int:
    places = (place for place, items in enumerate(zip(*rows, strict=False)) if any(item != items[0] for item in items))
    return next(places, min(map(len, rows)))


def _split_turns(fields: Fields) -> tuple[Messages, list[Messages]]:
    """Return the prompt and the two answers. Sides that hold the whole conversation give their shared start."""
    sides = [turns.to_turns(fields[side], "assistant") for side in SIDES]
    if all(side[0]["role"] != "assistant" for side in sides):
        start = min(count_common_prefix(*sides), len(sides[0]) - 1, len(sides[1]) - 1)
        while start and sides[0][start - 1]["role"] == "assistant":
            start -= 1
        if not start or any(side[start]["role"] != "assistant" for side in sides):
            raise BadChat("different_prompts", "chosen and rejected do not answer the same prompt")
        return turns.prepend_system(sides[0][:start], fields), [side[start:] for side in sides]
    if not fields.get("prompt"):
        raise BadChat("no_prompt", "it has no prompt. For plain text with a shared beginning, give --plain")
    return turns.prepend_system(turns.to_turns(fields["prompt"], "user"), fields), sides
