"""Reading what a user supplies: a bank of questions, documents for haystacks, and a tokenizer to size them."""

import random
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from decimal import Decimal
from fractions import Fraction
from functools import cached_property
from pathlib import Path
from typing import Any

from llm_foundry.alignment.gym.languages import Language, load_language
from llm_foundry.alignment.gym.making.drawing import Materials, split_of
from llm_foundry.alignment.gym.parsing.numbers import TooCostly
from llm_foundry.alignment.gym.parsing.replies import NoAttempt, Reply
from llm_foundry.alignment.gym.parsing.text import clean, fold
from llm_foundry.alignment.gym.tasks import BANK_TASK
from llm_foundry.alignment.gym.verifiers.number import Number
from llm_foundry.shared.inputs.discovery import ResolvedInput, discover_inputs
from llm_foundry.shared.inputs.options import InputOptions
from llm_foundry.shared.inputs.records import Record, get_field, read_records
from llm_foundry.shared.inputs.units import plan_units
from llm_foundry.shared.stages.fingerprint import settings_of
from llm_foundry.shared.tokens.counter import TokenCounter
from llm_foundry.shared.utils.charsets import AUTO
from llm_foundry.shared.utils.errors import UserError
from llm_foundry.shared.utils.logs import log

MOST_QUESTIONS = 5_000_000
MOST_DOCUMENT_CHARACTERS = 50_000_000
LARGEST_SIZE = 2_000_000  # of a word list or a haystack
_DECIMAL_COMMA = re.compile(r"-?\d[\d.]*,\d+")
_ACCOUNTING_MINUS = re.compile(r"\([\d.,]+\)|[\d.,]+-")


@dataclass(frozen=True)
class MaterialOptions:
    bank: list[str] | None = None
    question_key: str = "question"
    answer_key: str = "answer"
    whole_bank: bool = False
    documents: list[str] | None = None
    text_key: str = "text"
    tokenizer: str | None = None
    haystack_tokens: int | None = None
    list_words: int | None = None
    encoding: str = AUTO
    subset: str | None = None
    input_split: str | None = None
    download_only: bool = False

    ALWAYS_RECORDED = (
        *("question_key", "answer_key", "whole_bank", "text_key"),
        *("haystack_tokens", "list_words", "encoding"),
    )


class Supplies:
    """The materials, found but not yet read."""

    def __init__(self, options: MaterialOptions) -> None:
        if max(options.haystack_tokens or 0, options.list_words or 0) > LARGEST_SIZE:
            raise UserError(f"--haystack-tokens and --list-words can be at most {LARGEST_SIZE:,}.")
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
        return settings_of(self.options, without=(*by_content, "download_only")) | self._counter.settings()

    @cached_property
    def identities(self) -> list[dict[str, Any]]:
        roles = {"bank": self._bank, "documents": self._documents}
        return [each | {"role": role} for role, inputs in roles.items() for one in inputs for each in one.identities]

    @property
    def inputs(self) -> list[ResolvedInput]:
        return self._bank + self._documents

    def paths(self) -> list[Path]:
        return [Path(source.location) for found in self.inputs for source in found.sources]

    def read(self, language: Language, split: str, seed: int) -> Materials:
        try:
            bank = self._read_bank(language, split) if self._bank else []
        except UserError as error:  # the reader names the flag that other scripts have
            raise UserError(str(error).replace("--text-key", "--question-key")) from None
        random.Random(f"bank/{seed}").shuffle(bank)
        count = self._counter.count if self._counter.backend else None
        return Materials(bank, self._read_documents(), count, self.options.haystack_tokens, self.options.list_words)

    def _records(self, inputs: list[ResolvedInput], reading: InputOptions) -> Iterator[Record]:
        for unit in plan_units(inputs, reading, 0):
            yield from read_records(unit, reading, lambda _, reason: self.skipped.update([reason]))

    def _read_documents(self) -> list[str]:
        documents, size = [], 0
        for record in self._records(self._documents, self._document_reading) if self._documents else ():
            if text := clean(record.text).strip():
                documents.append(text)
            if (size := size + len(text)) > MOST_DOCUMENT_CHARACTERS:
                log.info(f"The haystacks use the first {len(documents):,} documents.")
                break
        if self._documents and not documents:
            raise UserError("--documents holds no text.")
        return documents

    def _read_bank(self, language: Language, split: str) -> list[tuple[str, str]]:
        options, bank = self.options, dict[str, tuple[str, str]]()
        for record in self._records(self._bank, self._bank_reading):
            fields = record.fields or {}
            question, answer = get_field(fields, options.question_key), get_field(fields, options.answer_key)
            if not isinstance(question, str) or not question.strip() or answer is None:
                self.skipped["no_question_or_answer"] += 1
            elif question.strip(" :").isalpha():  # a spreadsheet's "Total"
                self.skipped["question_is_one_word"] += 1
            elif (number := number_of(answer, language)) is None:
                if _DECIMAL_COMMA.fullmatch(str(answer).strip()):  # then its 1.250 would be misread in silence
                    raise UserError(
                        f"--bank has the answer '{answer}' ({record.id}), which is no number in {language.code}. "
                        "Write the answers with a decimal point and without grouping."
                    )
                self.skipped["answer_is_no_number"] += 1
            elif number_of(answer, load_language("eng_Latn")) not in (None, number):  # translations often keep 1,250
                self.skipped["answer_is_ambiguous"] += 1
            elif (subject := " ".join(fold(question).split())) in bank:
                self.skipped["repeated_question"] += 1
            elif options.whole_bank or split_of(BANK_TASK, subject) == split:
                bank[subject] = question.strip(), number
            else:
                self.skipped["in_the_other_split"] += 1
            if len(bank) > MOST_QUESTIONS:
                raise UserError(f"--bank has over {MOST_QUESTIONS:,} questions. Take a part, as in BANK:0-10.")
        reasons = ", ".join(f"{reason} {count:,}" for reason, count in self.skipped.most_common())
        if not bank:
            raise UserError(
                f"--bank has no usable question ({reasons or 'it is empty'}). It needs the fields "
                f"'{options.question_key}' (--question-key) and '{options.answer_key}' (--answer-key)."
            )
        if reasons:
            log.warning(f"The bank has {len(bank):,} questions for this split. Left out: {reasons}.")
        return list(bank.values())


def number_of(answer: object, language: Language) -> str | None:
    """Read a bank's answer as a reply would be read, and return it as `Number` takes it."""
    if isinstance(answer, str) and len(answer.split()) > 1 and not any(map(str.isdigit, answer)):
        return None  # "two thirds" is not 2
    try:
        if isinstance(answer, str) and not _ACCOUNTING_MINUS.fullmatch(answer.strip()):
            value, _ = Number("0", percent=True).stated(Reply.of(answer, "", language))
            decimal = Decimal(value.numerator) / value.denominator
            return Number.of(decimal if Fraction(decimal) == value and "/" not in answer[-20:] else value).answer
        return Number.of(Decimal(str(answer))).answer if type(answer) in (int, float) else None
    except (NoAttempt, TooCostly, ValueError):
        return None
