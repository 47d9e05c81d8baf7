"""Answer extraction: the one answer that a completion commits to.

The answer is found without looking at the right one, so saying more can never raise the chance of a hit.
"""

import functools
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TypeVar

import regex

from llm_foundry.alignment.gym.languages import GymLanguage
from llm_foundry.alignment.gym.parsing.numbers import WorkLimitExceeded, normalize_math
from llm_foundry.alignment.gym.parsing.text import clean, compile_phrases, fold, split_words
from llm_foundry.shared.chats.reasoning import THINK_CLOSE, THINK_OPEN

T = TypeVar("T")

MAX_STATEMENT_CHARS = 1000  # characters. Beyond it, a policy could paste the question's data and let us search it.
MAX_STATEMENTS = 200
_BOX = regex.compile(r"\\(?:boxed|fbox) ?(\{((?:[^{}]{1,1000}+|\{(?:[^{}]{1,99}+|\{[^{}]{0,99}+\}){0,9}+\}){0,99}+)\})")
_BOLD = regex.compile(r"\*\*([^*\n]{1,1000}+)\*\*")
_SENTENCE_END = regex.compile(r"(?<=[.!?।])[*_]{0,3}\s|\n")
_ASIDE = regex.compile(r"(?<=\S) (?=\()")
_NAMED = regex.compile(r"(?:\b[a-z] ?= ?)?\Z")
_BULLET = regex.compile(r"^[ \t]{0,8}(?:[-*•]|\d{1,2}[.)])[ \t]+(?=\S)", regex.MULTILINE)


class NoAttempt(Exception):
    """The reply is no real attempt, for the reason given."""


class AmbiguousAnswer(NoAttempt):
    """A statement names several answers, or takes its answer back."""


@dataclass(frozen=True)
class GymReply:
    """A completion, split into its reasoning and its reply, with its row's prompt and language."""

    text: str
    """What follows the reasoning."""
    reasoning: str
    prompt: str
    language: GymLanguage
    soft: bool = False

    @classmethod
    def parse(cls, completion: str, prompt: str, language: GymLanguage, soft: bool = False) -> "GymReply":
        """Split a completion. A chat template may have opened the reasoning, so `</think>` alone closes it."""
        reasoning, _, text = clean(completion).rpartition(THINK_CLOSE)
        if THINK_OPEN in text:
            raise NoAttempt("the reasoning never ends")
        if not any(map(str.isalnum, text)):
            raise NoAttempt("the reply is empty")
        if fold(completion).strip() == fold(prompt).strip():
            raise NoAttempt("the reply repeats the prompt")
        return cls(text.strip(), reasoning.replace("<think>", "").strip(), clean(prompt), language, soft)

    def has_hedge(self, statement: str) -> bool:
        hedges = self.language["replies.alternatives"] + self.language["replies.negations"]
        return bool(compile_phrases(hedges).search(statement))

    def refuse_hedges(self, statement: str) -> None:
        if self.has_hedge(statement):
            raise AmbiguousAnswer("it hedges")

    def extract_answer(self, read: Callable[[str], T | None], lines: bool = False) -> T:
        """Return the answer. `read` gets a folded statement, and gives None for one that names no answer.

        With `lines`, an answer may be a list with an item on each line.
        """
        text = fold(self.text).replace(fold(self.prompt), "").strip()
        marked = sorted(self._find_marked(text, lines))
        if len(marked) > MAX_STATEMENTS:
            raise WorkLimitExceeded
        if not marked:
            return self._read_unmarked(text, read)
        end, statement, _ = marked[-1]
        earlier = [each for _, each, is_working in marked[:-1] if not is_working]
        answer, rest = self._read_statement(statement, read)
        if any(_try_read(read, each) not in (None, answer) for each in earlier):
            raise AmbiguousAnswer("it marks different answers")
        bare_words = min(max(_count_words(statement), 1), 3)
        self._refuse_second_guess("\n".join([*earlier, rest, text[end:]]), answer, read, bare_words)
        return answer

    def _read_statement(self, statement: str, read: Callable[[str], T | None]) -> tuple[T, str]:
        """Return a statement's answer, and what follows. It is first read whole: German dates have full stops."""
        if (answer := _try_read(read, statement)) is not None:
            return answer, ""
        first, *rest = _SENTENCE_END.split(statement, maxsplit=1)
        try:
            return _read_or_raise(read, first), "".join(rest)
        except NoAttempt:
            aside = compile_phrases(self.language["replies.reasons"]).search(first) or _ASIDE.search(first)
            if aside and not self.has_hedge(first) and (answer := _try_read(read, first[: aside.start()])) is not None:
                return answer, "\n".join([first[aside.start() :], *rest])
            if (answer := self._read_bold(first, read)) is None:
                raise
            return answer, "".join(rest)

    def _find_marked(self, text: str, lines: bool) -> Iterator[tuple[int, str, bool]]:
        """Yield where each marked statement ends, what it says, and whether it is working under a heading."""
        for start, end, said in _find_boxes(text, lines):
            yield end, said, False
            before = text[max(start - 60, 0) : start].rpartition("\n")[2].rstrip("$\\( ").split()
            if len(before) > 1 and before[-1] in self.language["replies.alternatives"]:
                yield start, before[-2], False  # "26 or \boxed{25}"
        for mark in _compile_markers(self.language, lines).finditer(text):
            if not _BOX.search(mark["said"]):
                is_heading = "\n" in text[mark.start() : mark.start("said")]
                yield mark.end(), mark["said"], is_heading and ("=" in mark["said"] or _count_words(mark["said"]) > 3)
            elif not lines:
                self.refuse_hedges(mark["said"])

    def _read_unmarked(self, text: str, read: Callable[[str], T | None]) -> T:
        try:
            return _read_or_raise(read, text)
        except NoAttempt:
            answer = self._read_bold(text.rpartition("\n")[2], read)
            if answer is None or len(stressed := _BOLD.findall(text)) > MAX_STATEMENTS:
                raise
        alike = [each for each in stressed if len(split_words(each)) == len(split_words(stressed[-1]))]
        if any(_try_read(read, each) not in (None, answer) for each in alike):
            raise AmbiguousAnswer("it stresses different answers")
        return answer

    def _read_bold(self, line: str, read: Callable[[str], T | None]) -> T | None:
        """Return the answer that a line has in bold, unless it stands in a list of others."""
        bold = _BOLD.findall(line)
        if len(bold) != 1 or self.has_hedge(line) or (answer := _try_read(read, bold[0])) is None:
            return None
        before, _, after = line.partition(f"**{bold[0]}**")
        neighbours = [*regex.split("[,;] ", before)[-2:-1], *regex.split("[,;] ", after)[1:2]]
        self._refuse_second_guess("\n".join(neighbours), answer, read, _count_words(bold[0]))
        return answer

    def _refuse_second_guess(self, rest: str, answer: T, read: Callable[[str], T | None], bare_words: int) -> None:
        """Raise if another answer follows, bare or with an "or". An explanation may follow."""
        parts = [part for part in {*rest.split("\n"), *_SENTENCE_END.split(strip_bullets(rest))} if split_words(part)]
        if len(parts) > 2 * MAX_STATEMENTS:
            raise WorkLimitExceeded
        for part in sorted(parts):
            plain = compile_phrases(self.language["replies.alternatives"]).sub("", part)
            is_heading = regex.fullmatch(r"#++ \D++|[^\d:]++:[*_ ]*+", part)
            if plain != part or (_count_words(plain) <= bare_words and "=" not in plain and not is_heading):
                try:
                    other = read(plain[:MAX_STATEMENT_CHARS])
                except AmbiguousAnswer:
                    raise AmbiguousAnswer("more guesses follow the answer") from None
                if other not in (None, answer):
                    raise AmbiguousAnswer("another guess follows the answer")


def _find_boxes(text: str, lines: bool) -> list[tuple[int, int, str]]:
    """Return each box's start, end and content. Neighbouring boxes may hold one list: x = [3] and y = [2]."""
    boxes: list[tuple[int, int, str]] = []
    for box in _BOX.finditer(text):
        if len(boxes) > MAX_STATEMENTS:
            raise WorkLimitExceeded
        start, said = box.start(), box[2]
        if lines:
            said = "".join(_NAMED.findall(text[max(start - 8, 0) : start])) + said
            gap = text[boxes[-1][1] : start] if boxes and boxes[-1][2] != said else None
            if gap is not None and len(gap) < 40 and _count_words(normalize_math(gap)) <= 2:
                start, _, earlier = boxes.pop()
                said = f"{earlier}, {said}"
        boxes.append((start, box.end(), said))
    return boxes


def _count_words(text: str) -> int:
    return sum(not word[0].isdigit() for word in split_words(text))


def pick_unquoted(named: list[T], given: Callable[[], list[T]]) -> T:
    """Return the one value that is not quoted from the question, as 7 is in "The sum of 3 and 4 is 7"."""
    values = Counter(named)
    if len(values) > 1:
        values -= Counter(given())
    if len(values) != 1:
        raise AmbiguousAnswer("it names several answers")
    return next(iter(values))


def strip_bullets(statement: str) -> str:
    return str(_BULLET.sub("", statement)) if "\n" in statement.strip() else statement


@functools.cache
def _compile_markers(language: GymLanguage, lines: bool) -> regex.Pattern[str]:
    labels = compile_phrases([*language["replies.labels"], "answer", "final answer"]).pattern
    phrases = compile_phrases(language["replies.phrases"]).pattern
    said = r"(?:[^\n]++(?:\n\n(?=[-*•][ ]|\d\d?[.)][ ])|\n)?)++" if lines else r"[^\n]++"
    return regex.compile(
        rf"""(?: (?<=^|[.!?।,]\ ) (?:\\text(?:bf)?|[^\p{{L}}\p{{N}}\n]){{0,12}} {labels} [*_\ ]{{0,3}} [:ঃ] (?:-\ )?
               | {phrases} [*_\ ]{{0,3}} :? )
             [*_]{{0,3}} (?:\s|\$\$|\\\[|```[a-z]*\n){{0,9}} (?P<said>{said})
           | ^\#\#\#\#\ *+ (?P<said>[-\d][^\n\p{{L}}]*+)$
           | <answer> \s*+ (?P<said>[^<]{{1,{MAX_STATEMENT_CHARS}}}+) </answer>""",
        regex.MULTILINE | regex.VERBOSE,
    )


def _read_or_raise(read: Callable[[str], T | None], statement: str) -> T:
    if len(statement) > MAX_STATEMENT_CHARS:
        raise NoAttempt("it marks no short answer")
    if (answer := read(statement)) is None:
        raise NoAttempt("it names no answer")
    return answer


def _try_read(read: Callable[[str], T | None], statement: str) -> T | None:
    try:
        return _read_or_raise(read, statement)
    except NoAttempt:
        return None
