"""Matches a student's tokens with its teacher's by their bytes. Their ids are never assumed to agree.

Positions are aligned where both tokenizers start a token at the same byte of an answer. There the two distributions are
compared over groups: each token that both have, with the longer ones that begin with it and that only one of them has.
So a student's new token counts towards the teacher's first piece of it, and is not taken for a mistake.

A teacher with the token "The" never writes "e" after "Th". If it re-encodes a sampled "Th end", it would thus teach the
student to break that word. So there the groups that could merge with the text before them are left out.

If the templates end an answer with different tokens, all stop tokens form one group.
"""

import re
from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property, reduce
from itertools import accumulate, count
from operator import or_
from typing import NamedTuple

from llm_foundry.alignment.base_model import BaseModel
from llm_foundry.shared.inputs.conversations import count_common_prefix
from llm_foundry.shared.models.token_bytes import ByteVocabulary

UNALIGNED = -1
NO_BYTE = 256  # what a special token begins with
_LONGEST_MERGE = 8  # in tokens
_STOP = b"\xffstop"  # no text has this byte
_SPARE_ROW = "\ufffd".encode()


class PairedExample(NamedTuple):
    """One text in the ids of both models."""

    input_ids: list[int]
    teacher_ids: list[int]
    positions: list[int]
    """Of the student's tokens that are trained on."""
    teacher_positions: list[int]
    """For each of those, the teacher's token that starts at the same byte, or `UNALIGNED`."""
    merging_bytes: Sequence[int] = ()
    """For each aligned position of a sampled completion, as bits: the first bytes that are not compared there."""

    def list_unaligned_teacher_positions(self) -> list[int]:
        """Return the teacher's tokens of a completion that are aligned with none of the student's."""
        aligned, end = set(self.teacher_positions) - {UNALIGNED}, len(self.teacher_ids)
        return [position for position in range(min(aligned, default=end), end) if position not in aligned]


class _Side:
    """One model's tokens as bytes. A special token is its name."""

    def __init__(self, model: BaseModel, merges_stops: bool) -> None:
        self.vocabulary = ByteVocabulary(model.tokenizer)
        special = {number: model.tokenizer.convert_ids_to_tokens(number).encode() for number in self.vocabulary.special}
        self.bytes = self.vocabulary.bytes | special
        self.ids = {content: number for number, content in self.bytes.items()}
        if merges_stops:
            self.bytes |= dict.fromkeys(model.stop_ids, _STOP)
            self.ids = {content: number for content, number in self.ids.items() if self.bytes[number] != _STOP}
            self.ids[_STOP] = model.stop_ids[0]

    def spell(self, ids: list[int]) -> list[bytes]:
        return [self.bytes.get(number, _SPARE_ROW) for number in ids]


class TokenMatcher:
    """The correspondence between the tokenizers of a student and its teacher."""

    def __init__(self, student: BaseModel, teacher: BaseModel) -> None:
        self.student, self.teacher = student, teacher
        merges_stops = student.chats.terminator != teacher.chats.terminator
        self._own, self._theirs = _Side(student, merges_stops), _Side(teacher, merges_stops)
        self.shared = dict(zip(sorted(self._own.ids.keys() & self._theirs.ids.keys()), count()))
        """The group of each token that both have. One more, the last, is for tokens that begin with none of them."""

    def list_groups(self, student_rows: int, teacher_rows: int) -> tuple[list[int], list[int]]:
        """Return the group of each row of the student's output layer, and of the teacher's."""
        own = [self._find_group(number, self._own, self._theirs) for number in range(student_rows)]
        return own, [self._find_group(number, self._theirs, self._own) for number in range(teacher_rows)]

    def _find_group(self, number: int, side: _Side, other: _Side) -> int:
        content = side.bytes.get(number, b"")
        if content not in self.shared and number in side.vocabulary.bytes:
            for first in other.vocabulary.split(content)[:1]:
                if len(other.bytes[first]) < len(content):
                    return self._find_group(first, other, side)
        return self.shared.get(content, len(self.shared))

    def align(self, answer: list[int], teacher_answer: list[int]) -> list[int]:
        """Return for each of the student's tokens the index of the teacher's that starts at the same byte."""
        own, theirs = self._own.spell(answer), self._theirs.spell(teacher_answer)
        start, teacher_start, length = _find_common_text(own, theirs)
        indexes = {offset - teacher_start: index for index, offset in enumerate(_list_offsets(theirs))}
        offsets = (offset - start for offset in _list_offsets(own))
        return [indexes.get(offset, UNALIGNED) if 0 <= offset < length else UNALIGNED for offset in offsets]

    def pair_completion(self, prompt: list[int], teacher_prompt: list[int], completion: list[int]) -> PairedExample:
        """Give the teacher a sampled completion, as far as its context holds it and its tokenizer keeps the text."""
        room = self.teacher.context and self.teacher.context - len(teacher_prompt)
        translated = self._translate(completion)[:room]
        own, theirs = self._own.spell(completion), self._theirs.spell(translated)
        length = count_common_prefix(b"".join(own), b"".join(theirs))
        ends, teacher_ends = (
            {end: n for n, end in enumerate([0, *accumulate(map(len, each))])} for each in (own, theirs)
        )
        last = max(end for end in ends.keys() & teacher_ends.keys() if end <= length)
        places, merging = [], []
        for offset, piece in zip(_list_offsets(own), own[: ends[last]], strict=False):
            index = teacher_ends.get(offset, UNALIGNED)
            bits = self._find_merging_bytes(theirs[max(index - _LONGEST_MERGE, 0) : max(index, 0)])
            is_aligned = index != UNALIGNED and not bits >> self._get_first_byte(piece) & 1
            places.append(len(teacher_prompt) + index if is_aligned else UNALIGNED)
            merging += [bits] * is_aligned
        ids, teacher_ids = prompt + completion[: ends[last]], teacher_prompt + translated[: teacher_ends[last]]
        return PairedExample(ids, teacher_ids, list(range(len(prompt), len(ids))), places, merging)

    def list_first_bytes(self) -> list[int]:
        """Return the byte with which each group's tokens begin."""
        return [*map(self._get_first_byte, self.shared), NO_BYTE]

    def _get_first_byte(self, content: bytes) -> int:
        is_special = content == _STOP or self._theirs.ids.get(content) in self._theirs.vocabulary.special
        return NO_BYTE if is_special or not content else content[0]

    def _find_merging_bytes(self, before: list[bytes]) -> int:
        """Return as bits the bytes that the teacher's tokenizer might join to these tokens, were they to follow."""
        ends = () if self._is_extension else (b"".join(before[start:]) for start in range(len(before)))
        return reduce(or_, (self._next_bytes.get(end, 0) for end in ends), 0)

    @cached_property
    def _next_bytes(self) -> dict[bytes, int]:
        found: dict[bytes, int] = defaultdict(int)
        for content in self._theirs.vocabulary.bytes.values():
            for length in range(1, len(content)):
                found[content[:length]] |= 1 << content[length]
        return found

    @cached_property
    def _is_extension(self) -> bool:
        """Tell whether the student's tokenizer is the teacher's, but for tokens that were added or pruned."""
        own, theirs = self._own.vocabulary.ids, self._theirs.vocabulary.ids
        common = own.keys() & theirs.keys()
        return len(common) > len(theirs) / 2 and all(own[token] == theirs[token] for token in common)

    def _translate(self, completion: list[int]) -> list[int]:
        pieces, theirs, ids = self._own.spell(completion), self._theirs, []
        stops = completion[-1] in self.student.stop_ids and pieces[-1] in theirs.ids
        stop = [theirs.ids[pieces.pop()]] if stops else []
        if self._is_extension:  # the teacher reads the very tokens that were sampled, which encoding might not choose
            for number, piece in zip(completion, pieces, strict=False):
                ids += [number] if theirs.bytes.get(number) == piece else theirs.vocabulary.split(piece)
            return ids + stop
        decoded = b"".join(pieces).decode(errors="surrogateescape")
        for stray, text in re.findall("([\udc80-\udcff]+)|([^\udc80-\udcff]+)", decoded):
            if text:
                ids += self.teacher.chats.encode_continuation(text)
            else:
                ids += theirs.vocabulary.split(stray.encode(errors="surrogateescape"))
        return ids + stop


def _list_offsets(pieces: list[bytes]) -> list[int]:
    return [0, *accumulate(map(len, pieces))][:-1]


def _find_common_text(own: list[bytes], theirs: list[bytes]) -> tuple[int, int, int]:
    """Return where two renderings of an answer start to agree, and for how many bytes.

    A template may put spaces around an answer, or empty reasoning before it.
    """
    one, other = b"".join(own), b"".join(theirs)
    core = min(b"".join(own[:-1]).strip(), b"".join(theirs[:-1]).strip(), key=len)  # without the stop token
    starts = (one.rfind(core), other.rfind(core)) if one != other and core in one and core in other else (0, 0)
    return *starts, count_common_prefix(one[starts[0] :], other[starts[1] :])
