"""Reading what a user supplies: a bank of questions, documents for haystacks, and a tokenizer to size them.

A bank has up to 5 million questions, and each is asked once before any is repeated. In its answers, 5% is 5 if the
question asks for a percentage, and else 0.05. A decimal comma in a language that has none stops the run, unless the
bank has LaTeX answers, among which 2,5 is a list. A question is left out as `answer_is_no_number`,
`answer_is_ambiguous` (several boxes that are no list, or a number that English would read differently),
`repeated_question`, or `question_is_one_word` (such as a spreadsheet's "Total").

Haystacks use the first 50 million characters of the documents, or else repeat 40 filler sentences. Without a tokenizer,
a word counts as a token.
"""

import random
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

from llm_foundry.alignment.gym.languages import GymLanguage
from llm_foundry.alignment.gym.making.drawing import TaskResources, assign_split
from llm_foundry.alignment.gym.tasks import BANK_TASK
from llm_foundry.shared.answers.math_verify_process import require_math_verify
from llm_foundry.shared.answers.maths import MathAnswer
from llm_foundry.shared.answers.solutions import SeveralAnswers, is_ambiguous, read_solution
from llm_foundry.shared.answers.text import clean, fold
from llm_foundry.shared.flags import InputOptions
from llm_foundry.shared.inputs.discovery import ResolvedInput, discover_inputs
from llm_foundry.shared.inputs.records import Record, get_field, read_records
from llm_foundry.shared.inputs.units import plan_units
from llm_foundry.shared.stages.fingerprint import settings_of
from llm_foundry.shared.tokens.counter import TokenCounter
from llm_foundry.shared.utils.decoding import AUTO
from llm_foundry.shared.utils.errors import UserError
from llm_foundry.shared.utils.logs import log

MAX_QUESTIONS = 5_000_000
MAX_DOCUMENT_CHARS = 50_000_000
MAX_SIZE = 2_000_000  # of a word list or a haystack
_DECIMAL_COMMA = re.compile(r"-?\d[\d.]*,\d+")
_LATEX = re.compile(r"\\[a-z]{2}")


@dataclass(frozen=True)
class ResourceOptions:
    """The flags of generate.py that name or size the user's resources."""

    bank: list[str] | None = None
    question_key: str = "question"
    answer_key: str = "answer"
    whole_bank: bool = False
    documents: list[str] | None = None
    text_key: str = "text"
    tokenizer: str | None = None
    haystack_tokens: list[int] | None = None
    list_words: int | None = None
    encoding: str = AUTO
    subset: str | None = None
    input_split: str | None = None
    download_only: bool = False

    ALWAYS_RECORDED: ClassVar = ["question_key", "answer_key", "whole_bank", "text_key", "haystack_tokens"]
    ALWAYS_RECORDED += ["list_words", "encoding"]


class ResourceLoader:
    """Finds the user's resources at once, for the fingerprint, and reads them later."""

    def __init__(self, options: ResourceOptions) -> None:
        self.lengths = sorted(set(options.haystack_tokens or ()))
        if max([*self.lengths, options.list_words or 0]) > MAX_SIZE:
            raise UserError(f"--haystack-tokens and --list-words can be at most {MAX_SIZE:,}.")
        if options.bank:
            require_math_verify()
        self.options, self.skipped = options, Counter[str]()
        self._counter = TokenCounter.of(options.tokenizer, options.download_only)
        shared = InputOptions([], encoding=options.encoding, subset=options.subset, split=options.input_split)
        shared = replace(shared, download_only=options.download_only)
        self._bank_reading = replace(shared, input=options.bank or [], text_key=options.question_key, expects="rows")
        self._document_reading = replace(shared, input=options.documents or [], text_key=options.text_key)
        self._bank = discover_inputs(self._bank_reading) if options.bank else []
        self._documents = discover_inputs(self._document_reading) if options.documents else []

    def settings(self) -> dict[str, Any]:
        by_content = ("bank", "documents", "tokenizer", "subset", "input_split")
        settings = settings_of(self.options, without=(*by_content, "download_only")) | self._counter.settings()
        return settings | {"haystack_tokens": self.lengths if self.lengths[1:] else max(self.lengths, default=None)}

    @cached_property
    def identities(self) -> list[dict[str, Any]]:
        roles = {"bank": self._bank, "documents": self._documents}
        return [each | {"role": role} for role, inputs in roles.items() for one in inputs for each in one.identities]

    @property
    def inputs(self) -> list[ResolvedInput]:
        return self._bank + self._documents

    def paths(self) -> list[Path]:
        return [Path(source.location) for found in self.inputs for source in found.sources]

    def read(self, language: GymLanguage, split: str, seed: int) -> TaskResources:
        try:
            bank = self._read_bank(language, split) if self._bank else []
        except UserError as error:  # the reader names the flag that other scripts have
            raise UserError(str(error).replace("--text-key", "--question-key")) from None
        random.Random(f"bank/{seed}").shuffle(bank)
        count = self._counter.count if self._counter.backend else None
        length = max(self.lengths, default=None)
        return TaskResources(bank, self._read_documents(), count, length, self.options.list_words)

    def _records(self, inputs: list[ResolvedInput], reading: InputOptions) -> Iterator[Record]:
        for unit in plan_units(inputs, reading, 0):
            yield from read_records(unit, reading, lambda _, reason: self.skipped.update([reason]))

    def _read_documents(self) -> list[str]:
        documents, size = [], 0
        for record in self._records(self._documents, self._document_reading) if self._documents else ():
            if text := clean(record.text).strip():
                documents.append(text)
            if (size := size + len(text)) > MAX_DOCUMENT_CHARS:
                log.info(f"The haystacks use the first {len(documents):,} documents.")
                break
        if self._documents and not documents:
            raise UserError("--documents holds no text.")
        return documents

    def _read_bank(self, language: GymLanguage, split: str) -> list[tuple[str, MathAnswer]]:
        options, bank = self.options, dict[str, tuple[str, MathAnswer]]()
        has_latex, foreign = False, None
        for record in self._records(self._bank, self._bank_reading):
            fields = record.fields or {}
            question, answer = get_field(fields, options.question_key), get_field(fields, options.answer_key)
            has_latex |= bool(_LATEX.search(str(answer)))
            if not isinstance(question, str) or not question.strip() or answer is None:
                self.skipped["no_question_or_answer"] += 1
            elif question.strip(" :").isalpha():  # a spreadsheet's "Total"
                self.skipped["question_is_one_word"] += 1
            elif isinstance(right := _read_answer(answer, question, language), str):
                self.skipped[right] += 1
            else:
                if _DECIMAL_COMMA.fullmatch(right.answer):
                    foreign = foreign or f"'{right.answer}' ({record.id})"
                if (subject := " ".join(fold(question).split())) in bank:
                    self.skipped["repeated_question"] += 1
                elif options.whole_bank or assign_split(BANK_TASK, subject) == split:
                    bank[subject] = question.strip(), right
                else:
                    self.skipped["in_the_other_split"] += 1
            if len(bank) > MAX_QUESTIONS:
                raise UserError(f"--bank has over {MAX_QUESTIONS:,} questions. Take a part, as in BANK:0-10.")
        if foreign and not has_latex:  # among formulas it is a list. Elsewhere 1.250 would be misread in silence too.
            raise UserError(
                f"--bank has the answer {foreign}, which is no number in {language.code}. Write the answers with a "
                "decimal point and without grouping, and a list with a space after each comma."
            )
        reasons = ", ".join(f"{reason} {count:,}" for reason, count in self.skipped.most_common())
        if not bank:
            raise UserError(
                f"--bank has no usable question ({reasons or 'it is empty'}). It needs the fields "
                f"'{options.question_key}' (--question-key) and '{options.answer_key}' (--answer-key)."
            )
        if reasons:
            log.warning(f"The bank has {len(bank):,} questions for this split. Left out: {reasons}.")
        return list(bank.values())


def _read_answer(answer: object, question: str, language: GymLanguage) -> MathAnswer | str:
    """Return a bank's answer, or the reason to leave its question out."""
    try:
        right = read_solution(answer, question, language)
    except SeveralAnswers:
        return "answer_is_ambiguous"
    if right is None:
        return "answer_is_no_number"
    return "answer_is_ambiguous" if is_ambiguous(answer, question, language) else right
