"""The bytes that tokens stand for. " é" is `ĠÃ©` in byte-level BPE and `▁é` in SentencePiece, where `Ã©` is text."""

import json
import re
from typing import Any

from transformers.convert_slow_tokenizer import bytes_to_unicode

from llm_foundry.shared.models.tokenizer import load_backend, serialize_backend
from llm_foundry.shared.utils.errors import UserError

BYTE_LEVEL, SENTENCEPIECE, WORDPIECE = "byte-level BPE", "SentencePiece", "WordPiece"
_LETTERS: dict[int, str] = bytes_to_unicode()
_BYTES = {letter: byte for byte, letter in _LETTERS.items()}
BYTE_TOKEN, _SPACE = re.compile(r"<0x([0-9A-F]{2})>"), "\u2581"


class ByteVocabulary:
    """A tokenizer's vocabulary as bytes, in which different kinds of tokenizer can be compared."""

    def __init__(self, tokenizer: Any) -> None:
        serialised = serialize_backend(tokenizer)
        spec, self._backend = json.loads(serialised), load_backend(serialised)
        self.kind = _detect_kind(spec, tokenizer.name_or_path)
        self._subword_prefix = spec["model"].get("continuing_subword_prefix") or ""
        self.ids: dict[str, int] = tokenizer.get_vocab()
        self.added = {token.content: number for number, token in tokenizer.added_tokens_decoder.items()}
        self.special = {number for number, token in tokenizer.added_tokens_decoder.items() if token.special}
        self.special |= set(tokenizer.all_special_ids)
        # Of tokens with the same bytes, the one that encoding prefers comes last.
        ranked = sorted(self.ids, key=lambda token: (token in self.added, not self._is_second_choice(token), token))
        self.bytes = {self.ids[token]: self._to_bytes(token) for token in ranked if self.ids[token] not in self.special}

    def _is_second_choice(self, token: str) -> bool:
        return bool(BYTE_TOKEN.fullmatch(token) or (self._subword_prefix and token.startswith(self._subword_prefix)))

    def _to_bytes(self, token: str) -> bytes:
        if self.kind == SENTENCEPIECE:
            fallback = BYTE_TOKEN.fullmatch(token)
            return bytes.fromhex(fallback[1]) if fallback else token.replace(_SPACE, " ").encode()
        if token in self.added:
            return token.encode()
        if self.kind == WORDPIECE:
            inside = token.removeprefix(self._subword_prefix)
            if inside and inside != token:
                return inside.encode()
            # Punctuation and Chinese characters are words of their own, with no space before them.
            stands_alone = len(token) == 1 and 1 in self._backend.encode(f"a{token}").word_ids
            return (token if stands_alone else f" {token}").encode()
        return bytes(_BYTES[letter] for letter in token) if set(token) <= _BYTES.keys() else token.encode()

    def split(self, content: bytes) -> list[int]:
        """Return the pieces of some bytes in the middle of a text. They need not be whole characters."""
        if self.kind == BYTE_LEVEL:
            ids = self._tokenize("".join(_LETTERS[byte] for byte in content))
        elif self.kind == WORDPIECE:
            ids = self._backend.encode(content.decode(errors="ignore"), add_special_tokens=False).ids
            if ids and not content[:1].isspace() and self.bytes.get(ids[0], b"").startswith(b" "):
                ids[0] = self.ids.get(self._subword_prefix + self._backend.id_to_token(ids[0]), ids[0])
        else:
            ids = []
            decoded = content.decode(errors="surrogateescape")
            for stray, text in re.findall("([\udc80-\udcff])|([^\udc80-\udcff]+)", decoded):
                fallback = stray and f"<0x{ord(stray) - 0xDC00:02X}>"
                ids += [self.ids[fallback]] if fallback in self.ids else self._tokenize(text.replace(" ", _SPACE))
        return [number for number in ids if number not in self.special]

    def _tokenize(self, text: str) -> list[int]:
        return [piece.id for piece in self._backend.model.tokenize(text)]


def _detect_kind(spec: dict[str, Any], name: str) -> str:
    rules = json.dumps([spec[part] for part in ("normalizer", "pre_tokenizer", "decoder")], ensure_ascii=False)
    if not spec["model"].get("end_of_word_suffix"):
        if '"ByteLevel"' in rules:
            return BYTE_LEVEL
        if _SPACE in rules:
            return SENTENCEPIECE
        if spec["model"]["type"] == "WordPiece":
            return WORDPIECE
    raise UserError(f"The tokenizer of {name} is not {BYTE_LEVEL}, {SENTENCEPIECE} or {WORDPIECE}.")
