"""A BPE tokenizer's tokenizer.json, and its copies with tokens added and removed.

New ids are those of pruned tokens, so no more can be pruned than are added, and then follow the highest old one. Only
tokens that no other is built from are pruned, the last learned first. Text that used one still encodes, in smaller
pieces that the model knows less well.
"""

import heapq
import json
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import regex
from tokenizers import Tokenizer

from llm_foundry.shared.models.token_bytes import BYTE_LEVEL, ByteVocabulary
from llm_foundry.shared.models.tokenizer import get_vocab_size, serialize_backend
from llm_foundry.shared.utils.errors import UserError

_ASCII_WITHOUT_LETTERS = regex.compile(r"[!-@\[-`{-~\s▁]+")
# In byte-level BPE, these letters stand for the ASCII spaces and control characters.
_SPACE_BYTES = dict.fromkeys(range(0x100, 0x122), " ")


class NewToken(NamedTuple):
    """A token to add, spelt as in the vocabulary."""

    text: str
    frequency: int
    merge: tuple[str, str] | None = None
    """None for a character or a byte that the vocabulary lacks."""


class BpeVocabulary:
    """The vocabulary, merges and rules of a byte-level or SentencePiece-style BPE."""

    def __init__(self, tokenizer: Any, name: str) -> None:
        self.spec: dict[str, Any] = json.loads(serialize_backend(tokenizer))
        model = self.spec["model"]
        if model["type"] != "BPE" or model["continuing_subword_prefix"] or model["end_of_word_suffix"]:
            kind = "a BPE that marks the ends of words" if model["type"] == "BPE" else f"a {model['type']} model"
            raise UserError(
                f"--tokenizer {name} is {kind}. Only byte-level and SentencePiece-style BPE can be extended. "
                "Train a new tokenizer with tokenizer/train_bpe.py, and give that to merge/transplant.py."
            )
        self.is_byte_level = ByteVocabulary(tokenizer).kind == BYTE_LEVEL
        # With the added tokens: on loading, those outside the model's vocabulary would move behind the new ones.
        self.ids: dict[str, int] = tokenizer.get_vocab()
        self.size = get_vocab_size(tokenizer)
        self.reserved = {token["content"] for token in self.spec["added_tokens"]} | {model["unk_token"]}

    def is_language_neutral(self, token: str) -> bool:
        """Tell whether a token is only ASCII digits, punctuation and spaces, which code and maths depend on."""
        return bool(_ASCII_WITHOUT_LETTERS.fullmatch(token.translate(_SPACE_BYTES) if self.is_byte_level else token))

    def build(self, new: Sequence[NewToken] = (), removed: Sequence[str] = ()) -> Any:
        """Return a `tokenizers.Tokenizer` with the new tokens, the first of which take the removed ones' ids."""
        gone = set(removed[: len(new)])
        free = [*sorted(self.ids[token] for token in gone), *range(self.size, self.size + len(new) - len(gone))]
        vocab = {token: number for token, number in self.ids.items() if token not in gone}
        vocab |= {token.text: number for token, number in zip(new, free, strict=True)}
        merges = [merge for merge in self.spec["model"]["merges"] if "".join(merge) not in gone]
        merges += [token.merge for token in new if token.merge]
        model = self.spec["model"] | {"vocab": vocab, "merges": merges}
        return Tokenizer.from_str(json.dumps(self.spec | {"model": model}))

    def build_rules(self) -> Any:
        """Return a `tokenizers.Tokenizer` that only normalizes and splits. It is far quicker to build."""
        model = {"type": "BPE", "vocab": {}, "merges": []}
        return Tokenizer.from_str(json.dumps(self.spec | {"model": model, "added_tokens": []}))

    def find_unused_leaves(self, used: Collection[int], count: int) -> list[str]:
        """Return tokens that can go, in order: unused, and part of no token that stays. The last learned go first."""
        parts: dict[str, list[str]] = defaultdict(list)  # converted vocabularies have several merges for a token
        for merge in self.spec["model"]["merges"]:
            parts["".join(merge)] += merge
        uses = Counter(part for each in parts.values() for part in each)
        priority = {
            token: -rank
            for rank, token in enumerate(parts)
            if self.ids[token] not in used and token not in self.reserved and not self.is_language_neutral(token)
        }
        heap = sorted((rank, token) for token, rank in priority.items() if not uses[token])
        leaves: list[str] = []
        while heap and len(leaves) < count:
            leaves.append(heapq.heappop(heap)[1])
            for part in parts[leaves[-1]]:
                uses[part] -= 1
                if not uses[part] and part in priority:
                    heapq.heappush(heap, (priority[part], part))
        return leaves
