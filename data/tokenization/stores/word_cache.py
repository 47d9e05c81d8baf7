"""Encoding each different word once, for the tokenizers whose ids that cannot change."""

import functools
import json
import re
from itertools import chain
from typing import Any

from llm_foundry.shared.models.tokenizer import KEEP_JOINERS_PATTERN, load_backend

# A chunk ends where a space or newline follows something that is no white space.
_CHUNK = re.compile(r"(?:[ \n]*+[^ \n]++)+?(?<=\S)|.+", re.DOTALL)
_CACHED_CHUNKS, _CACHED_CHARS = 1 << 19, 1 << 22


class CachedTextEncoder:
    """Tokenizes batches of texts, from a cache of words where the tokenizer allows it."""

    def __init__(self, serialised: str) -> None:
        self._backend = load_backend(serialised)
        self.by_chunk = _no_token_crosses_chunks(json.loads(serialised))
        self._known: dict[str, list[int]] = {}
        self._chars = 0

    def encode(self, texts: list[str]) -> list[list[int]]:
        if not self.by_chunk:
            return self._encode_uncached(texts)
        if len(self._known) > _CACHED_CHUNKS or self._chars > _CACHED_CHARS:
            self._known, self._chars = {}, 0
        chunks = list(map(_CHUNK.findall, texts))
        new = list(set().union(*chunks).difference(self._known))
        self._known.update(zip(new, self._encode_uncached(new), strict=True))
        self._chars += sum(map(len, new))
        return [list(chain.from_iterable(map(self._known.__getitem__, own))) for own in chunks]

    def _encode_uncached(self, texts: list[str]) -> list[list[int]]:
        return [encoding.ids for encoding in self._backend.encode_batch_fast(texts, add_special_tokens=False)]


get_text_encoder = functools.lru_cache(maxsize=1)(CachedTextEncoder)


def _no_token_crosses_chunks(spec: dict[str, Any]) -> bool:
    """True for GPT-2's pattern and ours. Others, such as Llama 3's, join punctuation and the newline after it."""
    splitter = spec["pre_tokenizer"] or {"type": None}
    *before, last = splitter.get("pretokenizers") or [splitter]
    if spec["normalizer"] or last["type"] != "ByteLevel" or last["add_prefix_space"]:
        return False
    ours = {"type": "Split", "pattern": {"Regex": KEEP_JOINERS_PATTERN}, "behavior": "Isolated", "invert": False}
    return (before == [ours] or (not before and last["use_regex"])) and not any(
        token["lstrip"] or token["rstrip"] or token["single_word"] or re.search(r"\S[ \n]", token["content"])
        for token in spec["added_tokens"]
    )
