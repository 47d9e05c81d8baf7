"""Answer extraction: the one answer that a completion commits to.

The answer is found without looking at the right one, so saying more can never raise the chance of a hit.

An "Answer:" heading above the working is ignored. An explanation may follow a marked answer, but a second guess may
not. Without a mark, one bold answer on the last line counts too, unless it stands in a list. The labels of steps, such
as "1." and "Step 2:", are no answers.
"""

import functools
import operator
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TypeVar

import regex

from llm_foundry.shared.answers.language import AnswerLanguage
from llm_foundry.shared.answers.notation import as_math
from llm_foundry.shared.answers.numbers import WorkLimitExceeded, normalize_math
from llm_foundry.shared.answers.text import compile_phrases, fold, split_words

T = TypeVar("T")
_Reader = Callable[[str], T | None]
_Same = Callable[[T, T], bool]

MAX_STATEMENT_CHARS = 1000  # characters. Beyond it, a policy could paste the question's data and let us search it.
MAX_STATEMENTS = 200
_MAX_GUESS_WORDS = 8
_BRACED = functools.reduce(lambda inner, _: rf"(?:[^{{}}\\]++|\\.|\{{{inner}\}})*+", range(8), "")  # up to 8 deep
_BOX = regex.compile(rf"(?s)\\(?:boxed|fbox)(?| ?\{{({_BRACED})\}}| ([a-zA-Z\d])(?![\w.,]?\w))")
_BLANK = regex.compile(r"(?:\\phantom ?\{[^{}]*+\}|\\q?quad|\\[,; ]|[\s?~])*+")
_BOLD = regex.compile(r"\*\*([^*\n]{1,1000}+)\*\*")
# After an answer: the rest of its formula, its unit, the end of its environment, and code for a figure.
_NO_GUESS = regex.compile(
    r"""\A\ *(?:\\[,;:\ ]\ *)* (?:\\(?:pmod|approx|equiv|text|mbox)|[=^_]) (?:(?!\$|\\[)\]]|\bor\b).)*+
      | \A(?:\$|\\\))\ (?!or\b)\p{L}++(?=\.?(?:\s*+\Z|\n)|\.\ ) | \A[$\ ]*+\(mod\ \d++\)
      | \\(?:begin|end)\{(?:align|equation|eqnarray|gather)\*?\} | (?s:\[asy\].*?(?:\[/asy\]|\Z))""",
    regex.VERBOSE,
)
_BOLD_LABEL = regex.compile(r"^[-#• ]*+\*\*[^*\n]{1,200}+(?:(?<=:)\*\*|\*\*:)", regex.MULTILINE)
_SENTENCE_END = regex.compile(r"(?<=[.!?।])[*_]{0,3}\s|\n")
_SUM = regex.compile(r"\d[\p{L}/ ]{0,40}[-+*×x/÷] ?[$(]?\.?\d[\d.,]*+[\p{L}/) ]{0,40}\Z")
_ALGEBRA = regex.compile(r"[\\^]|\d[a-z]\b|(?<![\p{L}'])[a-z] ?[-+*/]|[-+*/] ?[a-z]\b")
_ASIDE = regex.compile(r"(?<=\S) (?=\()")
_NAMED = regex.compile(r"(?:\b[a-z] ?= ?)?\Z")
_STEP = regex.compile(
    r"""^(?:[ \t]{0,8}(?:\#{1,6}\ |[-*•]\ )?) (?:\*\*)?
        (?: (?P<number>\d{1,2}) (?:\)|\.(?=(?:\*\*)?\ +\S))
          | [\p{L}\p{M}]{2,20} \ (?P<number>\d{1,2}) (?:\*\*)? (?: [:)] | [.ঃ](?=(?:\*\*)?\ +\S) | \ [-–—](?=\ \p{L})
                                                                | (?<=^\#.*|\*\*)(?=\ *\n) ) )
        (?P<rest>.*)""",
    regex.MULTILINE | regex.VERBOSE,
)
_BULLET = regex.compile(r"^[ \t]{0,8}(?:[-*•]|\d{1,2}[.)])[ \t]+(?=\S)", regex.MULTILINE)


class NoAttempt(Exception):
    """The reply is no real attempt, for the reason given."""


class AmbiguousAnswer(NoAttempt):
    """A statement names several answers, or takes its answer back."""


@dataclass(frozen=True)
class ModelReply:
    """What a model wrote after its reasoning, with the prompt and its language."""

    text: str
    prompt: str
    language: AnswerLanguage
    last_line: bool = False
    """Whether working may end in its answer without a mark, as it may where the prompt asks for none."""

    def has_hedge(self, statement: str) -> bool:
        hedges = self.language["replies.alternatives"] + self.language["replies.negations"]
        return bool(compile_phrases(hedges).search(statement))

    def refuse_hedges(self, statement: str) -> None:
        if self.has_hedge(statement):
            raise AmbiguousAnswer("it hedges")

    def extract_answer(self, read: _Reader[T], lines: bool = False, same: _Same[T] = operator.eq) -> T:
        """Return the answer. `read` gets a folded statement, and gives None for one that names no answer.

        With `lines`, an answer may be a list with an item on each line. `same` tells whether two are one answer.
        """
        text = fold(self.text).replace(fold(self.prompt), "").strip()
        marked = sorted(self._find_marked(text, lines))
        if len(marked) > MAX_STATEMENTS:
            raise WorkLimitExceeded
        if not marked:
            return self._read_unmarked(text, read, same)
        end, statement, _ = marked[-1]
        earlier = [each for _, each, is_working in marked[:-1] if not is_working]
        answer, rest = self._read_statement(statement, read, same)
        if any(_differs(answer, _try_read(read, each), same) for each in earlier):
            raise AmbiguousAnswer("it marks different answers")
        bare_words = min(max(_count_words(statement), 1), 3)
        after = _NO_GUESS.sub("", text[end:])
        self._refuse_second_guess("\n".join([*earlier, rest, after]), answer, read, same, bare_words)
        return answer

    def list_marked(self) -> list[str]:
        """Return the folded statements that are marked as answers."""
        return [said for _, said, _ in sorted(self._find_marked(fold(self.text), lines=False))]

    def _read_statement(self, statement: str, read: _Reader[T], same: _Same[T]) -> tuple[T, str]:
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
            if (answer := self._read_bold(first, read, same)) is None:
                raise
            return answer, "".join(rest)

    def _find_marked(self, text: str, lines: bool) -> Iterator[tuple[int, str, bool]]:
        """Yield where each marked statement ends, what it says, and whether it is working under a heading."""
        for start, end, said in find_boxes(text, lines):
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

    def _read_unmarked(self, text: str, read: _Reader[T], same: _Same[T]) -> T:
        line = text.rpartition("\n")[2]
        if self.last_line and (answer := self._read_result(line, read)) is not None:
            self._refuse_second_guess("\n".join(_SENTENCE_END.split(text)[-2:-1]), answer, read, same, 0)
            return answer
        try:
            return _read_or_raise(read, text)
        except NoAttempt:
            answer = self._read_bold(_BOLD_LABEL.sub("", line), read, same)
            if answer is None and self.last_line and (sentences := _SENTENCE_END.split(text))[1:]:
                answer = _read_or_raise(read, sentences[-1])
                self._refuse_second_guess("\n".join(sentences[-2:-1]), answer, read, same, 0)
                return answer
            if answer is None or len(stressed := _BOLD.findall(_BOLD_LABEL.sub("", text))) > MAX_STATEMENTS:
                raise
        alike = [each for each in stressed if len(split_words(each)) == len(split_words(stressed[-1]))]
        if any(_differs(answer, _try_read(read, each), same) for each in alike):
            raise AmbiguousAnswer("it stresses different answers")
        return answer

    def _read_result(self, line: str, read: _Reader[T]) -> T | None:
        """Return the result of the one calculation in which a line ends, as in "so she has 9 * 2 = 18 eggs"."""
        sentence = _SENTENCE_END.split(line)[-1]
        if len(sentence) > MAX_STATEMENT_CHARS or sentence.count("=") != 1 or self.has_hedge(sentence):
            return None
        left, _, result = sentence.partition("=")
        return _try_read(read, result.strip()) if _SUM.search(left) and not _ALGEBRA.search(left) else None

    def _read_bold(self, line: str, read: _Reader[T], same: _Same[T]) -> T | None:
        """Return the answer that a line has in bold, unless it stands in a list of others."""
        bold = _BOLD.findall(line)
        if len(bold) != 1 or self.has_hedge(line) or (answer := _try_read(read, bold[0])) is None:
            return None
        before, _, after = line.partition(f"**{bold[0]}**")
        neighbours = [*regex.split("[,;] ", before)[-2:-1], *regex.split("[,;] ", after)[1:2]]
        self._refuse_second_guess("\n".join(neighbours), answer, read, same, _count_words(bold[0]))
        return answer

    def _refuse_second_guess(self, rest: str, answer: T, read: _Reader[T], same: _Same[T], bare_words: int) -> None:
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
                    if _count_words(plain) > _MAX_GUESS_WORDS or "=" in plain:
                        continue  # "Alternatively, we can …"
                    raise AmbiguousAnswer("more guesses follow the answer") from None
                if _differs(answer, other, same):
                    raise AmbiguousAnswer("another guess follows the answer")


def find_boxes(text: str, lines: bool) -> list[tuple[int, int, str]]:
    """Return each box's start, end and formula. Neighbouring boxes may hold one list: x = [3] and y = [2]."""
    boxes: list[tuple[int, int, str]] = []
    for box in _BOX.finditer(text):
        if len(boxes) > MAX_STATEMENTS:
            raise WorkLimitExceeded
        start, said = box.start(), box[1]
        if _BLANK.fullmatch(said):  # the gap of a puzzle
            continue
        if lines:
            said = "".join(_NAMED.findall(text[max(start - 8, 0) : start])) + said
            gap = text[boxes[-1][1] : start] if boxes and boxes[-1][2] != said else None
            if gap is not None and len(gap) < 40 and _count_words(normalize_math(gap)) <= 2:
                start, _, earlier = boxes.pop()
                said = f"{earlier}, {said}"
        boxes.append((start, box.end(), said))
    return [(start, end, as_math(said)) for start, end, said in boxes]


def _count_words(text: str) -> int:
    return sum(not word[0].isdigit() for word in split_words(text))


def _differs(answer: T, other: T | None, same: _Same[T]) -> bool:
    return other is not None and not (same(answer, other) or same(other, answer))


def pick_unquoted(named: list[T], given: Callable[[], list[T]]) -> T:
    """Return the one value that is not quoted from the question, as 7 is in "The sum of 3 and 4 is 7"."""
    values = Counter(named)
    if len(values) > 1:
        values -= Counter(given())
    if len(values) != 1:
        raise AmbiguousAnswer("it names several answers")
    return next(iter(values))


def strip_steps(text: str) -> str:
    """Remove the labels of steps that count from 1, such as "2." and "**Step 2:**", and the bold of their headings."""
    seen = {0}

    def strip(step: regex.Match[str]) -> str:
        if int(step["number"]) - 1 not in seen:
            return str(step[0])
        seen.add(int(step["number"]))
        is_open = step[0][: step.start("rest") - step.start()].count("**") == 1
        return str(step["rest"].replace("**", "", is_open).lstrip(": "))

    return str(_STEP.sub(strip, text))


def strip_bullets(statement: str) -> str:
    return str(_BULLET.sub("", statement)) if "\n" in statement.strip() else statement


@functools.cache
def _compile_markers(language: AnswerLanguage, lines: bool) -> regex.Pattern[str]:
    labels = compile_phrases([*language["replies.labels"], "answer", "final answer"]).pattern
    phrases = compile_phrases(language["replies.phrases"]).pattern
    said = r"(?:[^\n]++(?:\n\n(?=[-*•][ ]|\d\d?[.)][ ])|\n)?)++" if lines else r"[^\n]++"
    return regex.compile(
        rf"""(?: (?<=^|[.!?।,]\ ) (?:\\text(?:bf)?|[^\p{{L}}\p{{N}}\n]){{0,12}} {labels} [*_\ ]{{0,3}} [:ঃ] (?:-\ )?
               | {phrases} [*_\ ]{{0,3}} :? )
             [*_]{{0,3}} (?:\s|\$\$|\\\[|```[a-z]*\n){{0,9}} (?P<said>{said})
           | ^\#\#\#\#\ *+ (?P<said>[-\d][^\n\p{{L}}]*+)$
           | (?<!\#) \#\#\#\#\ *+ (?P<said>[^\n\#]++)\Z
           | <answer> \s*+ (?P<said>[^<]{{1,{MAX_STATEMENT_CHARS}}}+) </answer>""",
        regex.MULTILINE | regex.VERBOSE,
    )


def _read_or_raise(read: _Reader[T], statement: str) -> T:
    if len(statement) > MAX_STATEMENT_CHARS:
        raise NoAttempt("it marks no short answer")
    if (answer := read(statement)) is None:
        raise NoAttempt("it names no answer")
    return answer


def _try_read(read: _Reader[T], statement: str) -> T | None:
    try:
        return _read_or_raise(read, statement)
    except NoAttempt:
        return None
