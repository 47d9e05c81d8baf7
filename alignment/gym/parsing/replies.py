"""What a completion says, and the one answer that it commits to.

The answer is found without looking at the right one, so saying more can never raise the chance of a hit.
"""

import functools
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TypeVar

import regex

from llm_foundry.alignment.gym.languages import Language
from llm_foundry.alignment.gym.parsing.numbers import TooCostly, respell
from llm_foundry.alignment.gym.parsing.text import any_of, clean, fold, words
from llm_foundry.shared.chats.reasoning import THINK_CLOSE, THINK_OPEN

T = TypeVar("T")

LONGEST_STATEMENT = 1000  # characters. Beyond it, a policy could paste the question's data and let us search it.
MOST_STATEMENTS = 200
_BOX = regex.compile(r"\\(?:boxed|fbox) ?(\{((?:[^{}]{1,1000}+|\{(?:[^{}]{1,99}+|\{[^{}]{0,99}+\}){0,9}+\}){0,99}+)\})")
_BOLD = regex.compile(r"\*\*([^*\n]{1,1000}+)\*\*")
_SENTENCE_END = regex.compile(r"(?<=[.!?।])[*_]{0,3}\s|\n")
_ASIDE = regex.compile(r"(?<=\S) (?=\()")
_NAMED = regex.compile(r"(?:\b[a-z] ?= ?)?\Z")
_BULLET = regex.compile(r"^[ \t]{0,8}(?:[-*•]|\d{1,2}[.)])[ \t]+(?=\S)", regex.MULTILINE)


class NoAttempt(Exception):
    """The reply is no real attempt, for the reason given."""


class Unclear(NoAttempt):
    """A statement names several answers, or takes its answer back."""


@dataclass(frozen=True)
class Reply:
    text: str
    """What follows the reasoning."""
    reasoning: str
    prompt: str
    language: Language
    soft: bool = False

    @classmethod
    def of(cls, completion: str, prompt: str, language: Language, soft: bool = False) -> "Reply":
        """A chat template may have opened the reasoning, so `</think>` alone closes it."""
        reasoning, _, text = clean(completion).rpartition(THINK_CLOSE)
        if THINK_OPEN in text:
            raise NoAttempt("the reasoning never ends")
        if not any(map(str.isalnum, text)):
            raise NoAttempt("the reply is empty")
        if fold(completion).strip() == fold(prompt).strip():
            raise NoAttempt("the reply repeats the prompt")
        return cls(text.strip(), reasoning.replace("<think>", "").strip(), clean(prompt), language, soft)

    def hedges(self, statement: str) -> list[str]:
        return list(
            any_of(self.language["replies.alternatives"] + self.language["replies.negations"]).findall(statement)
        )

    def refuse_hedges(self, statement: str) -> None:
        if self.hedges(statement):
            raise Unclear("it hedges")

    def answer(self, read: Callable[[str], T | None], lines: bool = False) -> T:
        """Return the answer. `read` gets a folded statement, and gives None for one that names no answer.

        With `lines`, an answer may be a list with an item on each line.
        """
        text = fold(self.text).replace(fold(self.prompt), "").strip()
        marked = sorted(self._marked(text, lines))
        if len(marked) > MOST_STATEMENTS:
            raise TooCostly
        if not marked:
            return self._unmarked(text, read)
        end, statement, _ = marked[-1]
        earlier = [each for _, each, is_working in marked[:-1] if not is_working]
        answer, rest = self._in_statement(statement, read)
        if any(_quietly(read, each) not in (None, answer) for each in earlier):
            raise Unclear("it marks different answers")
        bare_words = min(max(_spelt_words(statement), 1), 3)
        self._refuse_second_guess("\n".join([*earlier, rest, text[end:]]), answer, read, bare_words)
        return answer

    def _in_statement(self, statement: str, read: Callable[[str], T | None]) -> tuple[T, str]:
        """Return a statement's answer, and what follows. It is first read whole: German dates have full stops."""
        if (answer := _quietly(read, statement)) is not None:
            return answer, ""
        first, *rest = _SENTENCE_END.split(statement, maxsplit=1)
        try:
            return _required(read, first), "".join(rest)
        except NoAttempt:
            aside = any_of(self.language["replies.reasons"]).search(first) or _ASIDE.search(first)
            if aside and not self.hedges(first) and (answer := _quietly(read, first[: aside.start()])) is not None:
                return answer, "\n".join([first[aside.start() :], *rest])
            if (answer := self._stressed(first, read)) is None:
                raise
            return answer, "".join(rest)

    def _marked(self, text: str, lines: bool) -> Iterator[tuple[int, str, bool]]:
        """Yield where each marked statement ends, what it says, and whether it is working under a heading."""
        for start, end, said in _boxes(text, lines):
            yield end, said, False
            before = text[max(start - 60, 0) : start].rpartition("\n")[2].rstrip("$\\( ").split()
            if len(before) > 1 and before[-1] in self.language["replies.alternatives"]:
                yield start, before[-2], False  # "26 or \boxed{25}"
        for mark in _marks(self.language, lines).finditer(text):
            if not _BOX.search(mark["said"]):
                is_heading = "\n" in text[mark.start() : mark.start("said")]
                yield mark.end(), mark["said"], is_heading and ("=" in mark["said"] or _spelt_words(mark["said"]) > 3)
            elif not lines:
                self.refuse_hedges(mark["said"])

    def _unmarked(self, text: str, read: Callable[[str], T | None]) -> T:
        try:
            return _required(read, text)
        except NoAttempt:
            answer = self._stressed(text.rpartition("\n")[2], read)
            if answer is None or len(stressed := _BOLD.findall(text)) > MOST_STATEMENTS:
                raise
        alike = [each for each in stressed if len(words(each)) == len(words(stressed[-1]))]
        if any(_quietly(read, each) not in (None, answer) for each in alike):
            raise Unclear("it stresses different answers")
        return answer

    def _stressed(self, line: str, read: Callable[[str], T | None]) -> T | None:
        """Return the answer that a line has in bold, unless it stands in a list of others."""
        bold = _BOLD.findall(line)
        if len(bold) != 1 or self.hedges(line) or (answer := _quietly(read, bold[0])) is None:
            return None
        before, _, after = line.partition(f"**{bold[0]}**")
        neighbours = [*regex.split("[,;] ", before)[-2:-1], *regex.split("[,;] ", after)[1:2]]
        self._refuse_second_guess("\n".join(neighbours), answer, read, _spelt_words(bold[0]))
        return answer

    def _refuse_second_guess(self, rest: str, answer: T, read: Callable[[str], T | None], bare_words: int) -> None:
        """An explanation may follow the answer. Another answer, bare or with an "or", may not."""
        parts = [part for part in {*rest.split("\n"), *_SENTENCE_END.split(without_bullets(rest))} if words(part)]
        if len(parts) > 2 * MOST_STATEMENTS:
            raise TooCostly
        for part in sorted(parts):
            plain = any_of(self.language["replies.alternatives"]).sub("", part)
            is_heading = regex.fullmatch(r"#++ \D++|[^\d:]++:[*_ ]*+", part)
            if plain != part or (_spelt_words(plain) <= bare_words and "=" not in plain and not is_heading):
                try:
                    other = read(plain[:LONGEST_STATEMENT])
                except Unclear:
                    raise Unclear("more guesses follow the answer") from None
                if other not in (None, answer):
                    raise Unclear("another guess follows the answer")


def _boxes(text: str, lines: bool) -> list[tuple[int, int, str]]:
    """Return each box's start, end and content. Neighbouring boxes may hold one list: x = [3] and y = [2]."""
    boxes: list[tuple[int, int, str]] = []
    for box in _BOX.finditer(text):
        if len(boxes) > MOST_STATEMENTS:
            raise TooCostly
        start, said = box.start(), box[2]
        if lines:
            said = "".join(_NAMED.findall(text[max(start - 8, 0) : start])) + said
            gap = text[boxes[-1][1] : start] if boxes and boxes[-1][2] != said else None
            if gap is not None and len(gap) < 40 and _spelt_words(respell(gap)) <= 2:
                start, _, earlier = boxes.pop()
                said = f"{earlier}, {said}"
        boxes.append((start, box.end(), said))
    return boxes


def _spelt_words(text: str) -> int:
    return sum(not word[0].isdigit() for word in words(text))


def new_one(named: list[T], given: Callable[[], list[T]]) -> T:
    """Return the one value that is not quoted from the question, as 7 is in "The sum of 3 and 4 is 7"."""
    values = Counter(named)
    if len(values) > 1:
        values -= Counter(given())
    if len(values) != 1:
        raise Unclear("it names several answers")
    return next(iter(values))


def without_bullets(statement: str) -> str:
    return str(_BULLET.sub("", statement)) if "\n" in statement.strip() else statement


@functools.cache
def _marks(language: Language, lines: bool) -> regex.Pattern[str]:
    labels = any_of([*language["replies.labels"], "answer", "final answer"]).pattern
    phrases = any_of(language["replies.phrases"]).pattern
    said = r"(?:[^\n]++(?:\n\n(?=[-*•][ ]|\d\d?[.)][ ])|\n)?)++" if lines else r"[^\n]++"
    return regex.compile(
        rf"""(?: (?<=^|[.!?।,]\ ) (?:\\text(?:bf)?|[^\p{{L}}\p{{N}}\n]){{0,12}} {labels} [*_\ ]{{0,3}} [:ঃ] (?:-\ )?
               | {phrases} [*_\ ]{{0,3}} :? )
             [*_]{{0,3}} (?:\s|\$\$|\\\[|```[a-z]*\n){{0,9}} (?P<said>{said})
           | ^\#\#\#\#\ *+ (?P<said>[-\d][^\n\p{{L}}]*+)$
           | <answer> \s*+ (?P<said>[^<]{{1,{LONGEST_STATEMENT}}}+) </answer>""",
        regex.MULTILINE | regex.VERBOSE,
    )


def _required(read: Callable[[str], T | None], statement: str) -> T:
    if len(statement) > LONGEST_STATEMENT:
        raise NoAttempt("it marks no short answer")
    if (answer := read(statement)) is None:
        raise NoAttempt("it names no answer")
    return answer


def _quietly(read: Callable[[str], T | None], statement: str) -> T | None:
    try:
        return _required(read, statement)
    except NoAttempt:
        return None
