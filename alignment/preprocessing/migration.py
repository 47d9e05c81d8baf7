"""Upgrade of models from the first release, which encoded typed tags such as <think> as control tokens.

A model that it finished is still right if no example had such a tag, and then keeps its fingerprint.
"""

import json
from dataclasses import replace
from typing import Any

import numpy as np

from llm_foundry.alignment.preprocessing.examples import ExampleEncoder
from llm_foundry.alignment.preprocessing.prepare import DatasetBuilder
from llm_foundry.alignment.preprocessing.turns import Fields
from llm_foundry.shared.chats.encoder import BadChat, ChatEncoder
from llm_foundry.shared.inputs.conversations import normalize_keys
from llm_foundry.shared.stages.manifest import Manifest
from llm_foundry.shared.utils.hashes import read_cache, write_cache
from llm_foundry.shared.utils.logs import log

_SETTING = {"typed_tags": "text"}


def get_typed_tags_setting(data: DatasetBuilder, stored: Manifest | None) -> dict[str, str]:
    if stored is None or "typed_tags" in stored["settings"]:
        return _SETTING if stored else {}
    is_released_model = "fingerprint" in stored and "contents" not in stored
    if not (is_released_model and data.encoder.base.chats.tags and stored["inputs"] == data.inputs):
        return {}
    if (found := read_cache("typed-tags", key := [data.key, data.contents])) is None:
        log.info("An earlier release made this output. Reading the input once, to see if it spells out control tokens.")
        write_cache("typed-tags", key, found := _encodes_differently(data))
    return _SETTING if found else {}


def _encodes_differently(data: DatasetBuilder) -> bool:
    base = data.encoder.base
    trusting = ChatEncoder.of(base.tokenizer, base.chats.backend, None, trust_tags=True).probed
    earlier = replace(data.encoder, base=replace(base, chats=trusting))
    for record in data.training.raw_records():
        text = json.dumps(fields := normalize_keys(record.fields or {}), ensure_ascii=False)
        has_tag = any(tag in text for tag in base.chats.tags)
        if has_tag and _encode_columns(earlier, fields) != _encode_columns(data.encoder, fields):
            return True
    return False


def _encode_columns(encoder: ExampleEncoder, fields: Fields) -> Any:
    try:
        return [np.asarray(column).tolist() for column in encoder.encode(fields).columns.values()]
    except BadChat:
        return None
