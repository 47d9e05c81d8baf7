"""`Chunk`, the run of tokens that every format's reader yields, and the special ids that mark documents in it."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from jinja2 import TemplateError
from numpy.typing import NDArray

from llm_foundry.shared.chats.templates import get_template
from llm_foundry.shared.models.tokenizer import get_bos_eos_ids, get_vocab_size
from llm_foundry.shared.utils.errors import UserError

CHUNK_TOKENS = 1 << 20
_OPENING_TOKENS = 3

Mask = NDArray[np.bool_]


@dataclass(frozen=True)
class ImportOptions:
    """Settings of import_tokens.py."""

    boundaries: str = "auto"
    eos_token_id: int | None = None
    pad_token_id: int | None = None
    eos: bool = True
    round_trip: bool = True


@dataclass(frozen=True)
class Chunk:
    """Consecutive tokens of a file, without padding. Its last document may go on in the next chunk."""

    ids: NDArray[Any]
    starts: Mask
    """True at each document's first token."""
    trained: Mask
    found_by: str
    """What told where the documents start."""


@dataclass(frozen=True)
class SpecialIds:
    """A tokenizer's special ids, with the user's in their place. One that it lacks is -1."""

    vocab_size: int
    base_vocab_size: int
    """Without added tokens."""
    bos: int
    eos: int
    pad: int
    special: list[int]
    of_chats: list[int]
    """Those that the chat template spells out, which tell a conversation from a text."""
    chat_openings: list[list[int]]
    """BOS with the ids that follow it in a conversation. Alone it tells nothing: <|im_start|> may open texts too."""

    @classmethod
    def of(cls, tokenizer: Any, options: ImportOptions) -> "SpecialIds":
        size, (bos, eos) = get_vocab_size(tokenizer), get_bos_eos_ids(tokenizer)
        eos = eos if options.eos_token_id is None else options.eos_token_id
        pad = tokenizer.pad_token_id if options.pad_token_id is None else options.pad_token_id
        if options.boundaries == "bos" and bos is None:
            raise UserError("--boundaries bos needs a tokenizer with a BOS token.")
        special = {number: token.content for number, token in tokenizer.added_tokens_decoder.items() if token.special}
        openings = _find_chat_openings(tokenizer, bos)
        spelled = [number for number, text in special.items() if text in str(tokenizer.chat_template)]
        of_chats = [number for number in spelled if number != eos and not (openings and number == bos)]
        bos, eos, pad = (-1 if number is None else number for number in (bos, eos, pad))
        return cls(size, tokenizer.vocab_size, bos, eos, pad, list(special), of_chats, openings)

    def find_chat_tokens(self, ids: NDArray[Any]) -> Mask:
        """Return where the ids show that they are of a conversation."""
        found, places = np.isin(ids, self.of_chats), np.flatnonzero(ids[: 1 - _OPENING_TOKENS] == self.bos)
        following = ids[places[:, None] + np.arange(_OPENING_TOKENS)]
        for opening in self.chat_openings:
            found[places] |= (following == opening).all(axis=1)
        return found

    def find_starts(self, ids: NDArray[Any], row_starts: Mask, by_bos: bool) -> Mask:
        """Return where documents start: with a row, and at BOS or after EOS."""
        if by_bos:
            return np.asarray(row_starts | (ids == self.bos))
        ends = ids == self.eos
        if self.bos == self.eos:  # as in GPT-2: one that would end an empty document opens the next
            ends &= ~(row_starts | np.roll(ends, 1))
        return np.asarray(row_starts | np.roll(ends, 1))


def _find_chat_openings(tokenizer: Any, bos: int | None) -> list[list[int]]:
    if not get_template(tokenizer):
        return []
    chat = [{"role": role, "content": "SampleText"} for role in ("user", "assistant")]
    try:
        ids = tokenizer.encode(tokenizer.apply_chat_template(chat, tokenize=False), add_special_tokens=False)
    except (TemplateError, TypeError):  # as from a template that needs other fields
        return []
    return [ids[at : at + _OPENING_TOKENS] for at, number in enumerate(ids[: 1 - _OPENING_TOKENS]) if number == bos]
