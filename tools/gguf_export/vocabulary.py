"""A tokenizer as GGUF stores it.

GGUF holds no rules for splitting or normalising text, only the name of a set that llama.cpp has built in. A tokenizer
with other rules loads there without an error and gives other ids, so it is refused here.

llama.cpp adds BOS to chats and plain prompts alike. If the tokenizer adds one and the chat template does not, the file
follows the template.
"""

import json
from typing import Any

import gguf
from gguf import TokenType
from tokenizers import Tokenizer

from llm_foundry.shared.chats.templates import get_template
from llm_foundry.shared.models.loading import SourceModel
from llm_foundry.shared.models.token_bytes import BYTE_TOKEN
from llm_foundry.shared.models.tokenizer import (
    GPT2_PATTERN,
    LLAMA3_PATTERN,
    QWEN2_PATTERN,
    QWEN35_PATTERN,
    adds_bos,
    get_vocab_size,
    serialize_backend,
)
from llm_foundry.shared.utils.errors import UserError

# llama.cpp's name for these patterns in turn, and for whether a word that is a token skips the merges.
_PRE_TOKENIZERS = {
    ((GPT2_PATTERN,), False): "gpt-2",
    ((r"\p{N}", GPT2_PATTERN), False): "smollm",
    ((QWEN2_PATTERN,), False): "qwen2",
    ((QWEN35_PATTERN,), False): "qwen35",
    ((LLAMA3_PATTERN,), False): "dbrx",
    ((LLAMA3_PATTERN,), True): "llama-bpe",
}
_SPACE = "\u2581"
_REPLACE_SPACE = {"type": "Replace", "pattern": {"String": " "}, "content": _SPACE}
_PREPEND_SPACE = {"type": "Prepend", "prepend": _SPACE}


class GgufVocabulary:
    """A model's tokenizer, stop tokens and chat template. Raises `UserError` if llama.cpp would read them otherwise."""

    def __init__(self, source: SourceModel, assume_nfc: bool) -> None:
        self.tokenizer, self._source = source.require_tokenizer(), source
        self.template = get_template(self.tokenizer)
        self.backend = Tokenizer.from_str(serialised := serialize_backend(self.tokenizer))
        self.stop_ids = [number for number in source.stop_ids if self.backend.id_to_token(number)]
        self._spec = spec = json.loads(serialised)
        self._added = {token["id"]: token for token in spec["added_tokens"]}
        if get_vocab_size(self.tokenizer) > source.layout.vocab_size:
            raise UserError(f"{source.name} has more tokens than embeddings. Run tools/resize_embeddings.py first.")
        if (kind := spec["model"]["type"]) != "BPE":
            raise self.make_error(
                f"It is a {kind} model, and only BPE is read alike (there, unigram has no byte tokens)."
            )
        normalizers, splitters = _list_steps(spec["normalizer"]), _list_steps(spec["pre_tokenizer"])
        self.needs_nfc = {"type": "NFC"} in normalizers
        if self.needs_nfc and not assume_nfc:
            raise self.make_error("It normalises text to NFC. If your programs will send NFC, give --assume-nfc.")
        self.is_byte_level = any(step["type"] == "ByteLevel" for step in splitters)
        known = [{"type": "NFC"}, *([] if self.is_byte_level else [_REPLACE_SPACE, _PREPEND_SPACE])]
        if unknown := [step["type"] for step in normalizers if step not in known]:
            raise self.make_error(f"It normalises text ({', '.join(unknown)}), and llama.cpp does not.")
        if self.is_byte_level:
            self.pre_tokenizer, self._adds_space = self._name_pre_tokenizer(splitters), False
        else:
            self._check_sentencepiece(splitters)
            self.pre_tokenizer = "default"
            self._adds_space = _PREPEND_SPACE in normalizers or any(s["prepend_scheme"] != "never" for s in splitters)

    def make_error(self, why: str) -> UserError:
        return UserError(f"llama.cpp would read text differently from the tokenizer of {self._source.name}. {why}")

    def _name_pre_tokenizer(self, steps: list[dict[str, Any]]) -> str:
        patterns: list[str] = []
        for step in steps:
            if step["type"] == "ByteLevel" and not step["add_prefix_space"]:
                patterns += [GPT2_PATTERN] if step["use_regex"] else []
            elif step["type"] == "Split" and step["behavior"] == "Isolated" and not step["invert"]:
                patterns += step["pattern"].values()
            else:
                patterns.append(r"\p{N}" if step.get("individual_digits") else step["type"])
        if not (name := _PRE_TOKENIZERS.get((tuple(patterns), self._spec["model"]["ignore_merges"]))):
            raise self.make_error(
                f"It does not know the split pattern {' and then '.join(patterns)}. "
                "docs/gguf.md lists those that it knows, and says how to move a model to one."
            )
        return name

    def _check_sentencepiece(self, splitters: list[dict[str, Any]]) -> None:
        model = self._spec["model"]
        if not model["byte_fallback"] or any(step["type"] != "Metaspace" or step["split"] for step in splitters):
            raise self.make_error("It is neither byte-level BPE, nor SentencePiece's with a token for each byte.")
        # llama.cpp has scores in place of merges, and so joins any two pieces that spell a token.
        for token in self._score_tokens():
            if len(pieces := [piece.value for piece in self.backend.model.tokenize(token)]) == 2:
                raise self.make_error(f"llama.cpp would join {pieces} into {token!r}, for which it has no merge.")

    def _score_tokens(self) -> dict[str, float]:
        """Return a score for each token of several characters that is neither added nor a byte, by its first merge."""
        model, added = self._spec["model"], self.tokenizer.get_added_vocab()
        ranks = {"".join(pair): rank for rank, pair in reversed(list(enumerate(model["merges"])))}
        longer = (token for token in model["vocab"] if len(token) > 1 and token not in added)
        tokens = (token for token in longer if not BYTE_TOKEN.fullmatch(token))
        return {token: -float(ranks.get(token, len(model["merges"]))) for token in tokens}

    def render(self, messages: list[dict[str, Any]]) -> str:
        """Return transformers' prompt for a chat."""
        return str(self.tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True))

    @property
    def adds_bos(self) -> bool:
        """llama.cpp puts BOS before a chat too, so it may not if the template does not."""
        starts_text = adds_bos(self.tokenizer)
        question = [{"role": "user", "content": "a"}]
        return starts_text and (not self.template or self.render(question).startswith(self.tokenizer.bos_token))

    def add_to(self, writer: gguf.GGUFWriter) -> None:
        tokens, kinds = zip(*map(self._describe_token, range(self._source.layout.vocab_size)), strict=True)
        writer.add_tokenizer_model("gpt2" if self.is_byte_level else "llama")
        writer.add_tokenizer_pre(self.pre_tokenizer)
        writer.add_token_list(tokens)
        writer.add_token_types(kinds)
        if self.is_byte_level:
            writer.add_token_merges([" ".join(pair) for pair in self._spec["model"]["merges"]])
        else:
            scores = self._score_tokens()
            writer.add_token_scores([scores.get(token, 0.0) for token in tokens])
        writer.add_add_space_prefix(self._adds_space)
        writer.add_add_bos_token(self.adds_bos)
        writer.add_add_eos_token(False)
        eos, bos = self.tokenizer.eos_token_id, self.tokenizer.bos_token_id
        stops = sorted(self.stop_ids, key=lambda number: number != eos)
        ids = dict(zip(("eos", "eot", "eom"), stops, strict=False))  # it knows further ones only by their text
        ids["bos"] = eos if bos is None else bos  # or llama.cpp would take an ordinary token
        ids |= {"unknown": self.tokenizer.unk_token_id, "padding": self.tokenizer.pad_token_id}
        for role, number in ids.items():
            if number is not None:
                writer.add_uint32(f"tokenizer.ggml.{role}_token_id", number)
        if self.template:
            writer.add_chat_template(self.template)

    def _describe_token(self, number: int) -> tuple[str, TokenType]:
        if (token := self.backend.id_to_token(number)) is None:
            return f"<|padding_{number}|>", TokenType.UNUSED
        if (added := self._added.get(number)) is None:
            return token, TokenType.BYTE if BYTE_TOKEN.fullmatch(token) and not self.is_byte_level else TokenType.NORMAL
        if added["special"]:
            return token, TokenType.CONTROL
        # llama.cpp looks for added tokens in the text as it is typed.
        return token if self.is_byte_level else token.replace(_SPACE, " "), TokenType.USER_DEFINED


def _list_steps(step: dict[str, Any] | None) -> list[dict[str, Any]]:
    """Flatten a normalizer or a pre-tokenizer."""
    if step and step["type"] == "Sequence":
        inner = step["normalizers" if "normalizers" in step else "pretokenizers"]
        return [each for part in inner for each in _list_steps(part)]
    return [step] if step else []
