"""SentencePiece's BPE and unigram models, and the transformers tokenizer that gives the same ids.

sentencepiece.model is written too. No piece contains a newline, so a chat prompt never merges with its answer. Of the
digits, only 0 to 9 are always tokens of their own.
"""

import io
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import sentencepiece
from sentencepiece import sentencepiece_model_pb2
from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers

from llm_foundry.shared.stages.output_dir import OutputDir
from llm_foundry.shared.utils.errors import UserError, first_line
from llm_foundry.tokenizer.vocabulary.options import ROLES, SPECIAL_TOKENS, TokenizerOptions

MODEL_FILE = "sentencepiece.model"
SPACE = "\u2581"
_NORMAL, _USER_DEFINED = 1, 4  # kinds of piece
_SCORE_STEP = 1 / 64
_SCORE_OF_SPACES, _NEVER = -6.0, -1e5


@dataclass(frozen=True)
class SentencePieceOptions:
    """Settings that only SentencePiece has."""

    model_type: str = "bpe"
    nfkc: bool = False
    character_coverage: float = 0.9999

    ALWAYS_RECORDED = ("model_type", "nfkc", "character_coverage")


@dataclass(frozen=True)
class SentencePieceTrainer:
    """Trains a SentencePiece model, saves it, and returns it converted for tokenizers."""

    kind: SentencePieceOptions

    def __call__(self, texts: Iterator[str], options: TokenizerOptions, folder: OutputDir) -> Any:
        model = self._train(texts, options)
        if self.kind.model_type == "unigram":
            _make_portable(model)
        with folder.create(MODEL_FILE) as file:
            file.write(model.SerializeToString())
        return convert_to_tokenizers(model)

    def _train(self, texts: Iterator[str], options: TokenizerOptions) -> Any:
        # Unless each of their characters has a piece, tokenizers takes a typed "<0x41>" or "<|pad|>" for that token.
        characters = "".join(sorted(set("".join(SPECIAL_TOKENS) + "x0123456789ABCDEF")))
        needed = "" if self.kind.model_type == "bpe" else characters
        # No piece may hold a newline, or a chat prompt's last one would merge with the start of the answer.
        lines = (line for text in texts for line in text.split("\n"))
        sample = list(filter(None, [*lines, needed]))  # here, since the trainer would garble an error of the reader
        roles: dict[str, Any] = {}
        for role in ("eos", "bos", "pad", "unk"):
            roles |= {f"{role}_id": SPECIAL_TOKENS.index(token := ROLES[f"{role}_token"]), f"{role}_piece": token}
        sentencepiece.set_random_generator_seed(options.seed % 2**32)
        try:
            sentencepiece.SentencePieceTrainer.train(
                sentence_iterator=(sample.pop() for _ in range(len(sample))),
                model_writer=(written := io.BytesIO()),
                model_type=self.kind.model_type,
                vocab_size=options.vocab_size,
                hard_vocab_limit=False,
                character_coverage=self.kind.character_coverage,
                required_chars=needed,
                byte_fallback=True,
                split_digits=True,
                # With these three defaults, it would flatten newlines and indentation, and change characters.
                normalization_rule_name="nfkc" if self.kind.nfkc else "identity",
                remove_extra_whitespaces=False,
                add_dummy_prefix=False,
                max_sentence_length=1 << 14,  # in bytes, and above any passage; it skips longer ones in silence
                control_symbols=SPECIAL_TOKENS[4:],
                user_defined_symbols=[token.replace(" ", SPACE) for token in options.list_added_tokens()],
                num_threads=16,  # fixed, since sums over threads round differently
                minloglevel=2,
                **roles,
            )
        except (RuntimeError, ValueError) as error:
            if least := re.search(r"smaller than required_chars\. \d+ vs (\d+)", str(error)):
                raise UserError(
                    f"--vocab-size must be {least[1]} or more for these characters. Or lower --character-coverage."
                ) from None
            raise UserError(f"SentencePiece cannot train on this text: {first_line(error)}.") from None
        model = sentencepiece_model_pb2.ModelProto()
        model.ParseFromString(written.getvalue())
        return model


def _make_portable(model: Any) -> None:
    """Remove what would let SentencePiece and tokenizers choose different splits of a text.

    One adds scores in 32 bits and the other in 64, so scores are rounded until both sums are exact. Runs of spaces
    become ordinary pieces, since they overlap with words and the two would settle that differently.
    """
    for piece in model.pieces:
        if piece.type == _USER_DEFINED and not piece.piece.strip(SPACE):
            piece.type, piece.score = _NORMAL, _SCORE_OF_SPACES
        piece.score = round(piece.score / _SCORE_STEP) * _SCORE_STEP


def convert_to_tokenizers(model: Any) -> Any:
    pieces = list(model.pieces)
    if model.trainer_spec.model_type == model.trainer_spec.UNIGRAM:
        scores = [(piece.piece, piece.score if piece.type == _NORMAL else _NEVER) for piece in pieces]
        tokenizer = Tokenizer(models.Unigram(scores, model.trainer_spec.unk_id, byte_fallback=True))
    else:
        ids = {piece.piece: number for number, piece in enumerate(pieces)}
        learnt = {piece.piece: piece.score for piece in pieces if piece.type == _NORMAL}
        ranked = sorted(learnt, key=lambda piece: -learnt[piece])
        halves = ((piece[:cut], piece[cut:]) for piece in ranked for cut in range(len(piece) - 1, 0, -1))
        merges = [pair for pair in halves if pair[0] in learnt and pair[1] in learnt]
        tokenizer = Tokenizer(models.BPE(ids, merges, unk_token=ROLES["unk_token"], byte_fallback=True))
    table = model.normalizer_spec.precompiled_charsmap
    steps = [*([normalizers.Precompiled(table)] if table else []), normalizers.Replace(" ", SPACE)]
    tokenizer.normalizer = normalizers.Sequence(steps)
    tokenizer.decoder = decoders.Sequence([decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()])
    tokenizer.add_special_tokens([AddedToken(token, special=True, normalized=False) for token in SPECIAL_TOKENS])
    tokenizer.add_tokens([AddedToken(piece.piece, normalized=True) for piece in pieces if piece.type == _USER_DEFINED])
    return tokenizer
