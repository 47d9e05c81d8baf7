"""SFT's examples: conversations, prompts with completions, and rows that are ids already.

With `assistant_only_loss` off, all tokens of a raw conversation's last example are trained on, unless it has an answer
that is marked as not to be learnt.
"""

import json
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow
from numpy.typing import NDArray

from llm_foundry.alignment.preprocessing.examples import IDS, EncodedExample, ExampleEncoder
from llm_foundry.shared.inputs.conversations import (
    Fields,
    fields_error,
    get_first_question,
    is_conversation,
    read_conversation,
    refuse_pair,
)
from llm_foundry.shared.models.tokenizer import get_vocab_size, hash_vocabulary, reset_backend_options
from llm_foundry.shared.stages.manifest import find_manifest
from llm_foundry.shared.tokens.dataset import IGNORE_INDEX, TokenDataset
from llm_foundry.shared.utils.errors import BadChat
from llm_foundry.shared.utils.files import digest

_MASKS = ("labels", "assistant_masks", "completion_mask")


@dataclass
class ConversationEncoder(ExampleEncoder):
    """Encodes a conversation, a prompt with its completion, or given ids, as input_ids and labels."""

    stored_name = "Conversations"
    schema = pyarrow.schema({"input_ids": IDS, "labels": IDS})
    assistant_only: bool

    @cached_property
    def _vocabulary(self) -> int:
        return get_vocab_size(self.base.tokenizer)

    @cached_property
    def _overridden_tokenizer(self) -> str | None:
        """The hash of the model's tokenizer.json, if the loaded tokenizer splits text by its family's rules instead."""
        if not (path := Path(self.base.name, "tokenizer.json")).is_file():
            return None
        written = reset_backend_options(path.read_text("utf-8"))
        own, loaded = json.loads(written), json.loads(self.base.chats.backend)
        return digest(written) if any(own[key] != loaded[key] for key in ("normalizer", "pre_tokenizer")) else None

    def check_store(self, store: TokenDataset) -> str | None:
        if store.manifest["tokenizer"]["hash"] != hash_vocabulary(self.base.tokenizer):
            return f"was encoded with another tokenizer than that of {self.base.name}"
        if self.assistant_only and not any(shard.has_mask for shard in store.shards):
            return "holds no conversation. To train on all of its tokens, set training.assistant_only_loss=false"
        for manifest in filter(None, (find_manifest(each.folder) for each in store.stores)):
            if manifest["settings"].get("tokenizer") == self._overridden_tokenizer is not None:
                return (
                    f"was encoded with the tokenizer.json of {self.base.name}, which transformers loads with other "
                    "rules beside this kind of model. Export the model from its checkpoint again"
                )
            template = manifest["counts"].get("conversations") and manifest["settings"].get("chat_template")
            if template and template != digest(self.base.chats.template.source):
                return "was encoded with another chat template than the model would get. Give that as --chat-template"
        return None

    def split_documents(self, fields: Fields) -> list[Fields]:
        positions = fields.get("position_ids")
        if not isinstance(positions, list) or not isinstance(fields.get("input_ids"), list):
            return [fields]
        lists = {key: fields[key] for key in ("input_ids", *_MASKS) if isinstance(fields.get(key), list)}
        bounds = [0, *(place for place, position in enumerate(positions) if place and position == 0), None]
        return [{key: values[start:end] for key, values in lists.items()} for start, end in pairwise(bounds)]

    def read_chats(self, fields: Fields) -> list[Fields]:
        if fields.get("input_ids") is not None:
            return []
        if not is_conversation(fields):
            raise fields_error(
                fields, "messages, conversations, instruction and output, prompt and completion, or input_ids"
            )
        chat = read_conversation(fields, masks_prompt=self.assistant_only)
        refuse_pair(chat)
        return [self.add_template_options(chat)]

    def encode(self, fields: Fields) -> list[EncodedExample]:
        prompt: Any
        trains_all = not self.assistant_only
        if chats := self.read_chats(fields):
            messages = chats[0]["messages"]
            rows = [(np.array(ids), trained) for ids, trained in self.base.chats.encode(chats[0])]
            prompt = get_first_question(messages)
            trains_all &= all(message.get("weight") != 0 for message in messages)
        else:
            ids, trained = self._given_ids(fields)
            rows = [(ids, trained)]
            prompt = ids[: trained.argmax() if not trained[:2].any() else None].tolist()
        rows[-1][1][:] |= trains_all  # the last has the whole conversation
        for _, trained in rows:
            trained[0] = False
        if not any(trained.any() for _, trained in rows):
            raise BadChat("no_answer", "none of its tokens is trained on")
        cut, most = self.check_length(max(len(ids) for ids, _ in rows)), self.max_length
        examples = []
        for ids, trained in rows:
            if trained[:most].any():
                columns = {"input_ids": ids[:most], "labels": np.where(trained, ids, IGNORE_INDEX)[:most]}
                columns = {key: row.astype(np.int32) for key, row in columns.items()}
                examples.append(EncodedExample(columns, prompt, min(len(ids), most), cut))
        if not examples:
            raise BadChat("answer_cut_off", f"training.max_length, {most:,}, cuts all of its answers off")
        return examples

    def _given_ids(self, fields: Fields) -> tuple[NDArray[Any], NDArray[np.bool_]]:
        ids = _read_ids(fields, "input_ids")
        if ids.min() < 0 or ids.max() >= self._vocabulary:
            raise BadChat("wrong_ids", f"it has ids that the tokenizer's {self._vocabulary:,} do not include")
        masks = {key: _read_ids(fields, key) for key in _MASKS if fields.get(key) is not None}
        if self.assistant_only and not masks:
            raise fields_error(fields, "labels or assistant_masks, unless training.assistant_only_loss is false")
        trained = np.ones(len(ids), bool)
        for key, mask in masks.items():
            if len(mask) != len(ids):
                raise BadChat("wrong_ids", f"it has {len(ids):,} input_ids and {len(mask):,} {key}")
            if key == "labels" and ((mask != ids) & (mask != IGNORE_INDEX)).any():
                raise BadChat("wrong_ids", "its labels are not its input_ids. They must not be shifted")
            trained &= mask != (IGNORE_INDEX if key == "labels" else 0)
        return ids, trained


def _read_ids(fields: Fields, key: str) -> NDArray[np.int64]:
    try:
        if (array := np.array(fields[key])).ndim == 1 and array.dtype.kind in "ib":
            return array.astype(np.int64)
    except ValueError:
        pass
    raise BadChat("wrong_ids", f"its {key} are no list of whole numbers")
