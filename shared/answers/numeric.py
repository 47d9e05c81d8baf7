"""The one number that a reply gives as its answer. A number that is part of a formula, as in 5i or ln 2, is none.

So an exclamation mark directly after the digits is a factorial. Between dollar signs or in a box, letters are variables
unless they are set as text or are a common unit of several letters. Numbers in words are read up to twelve, if they
stand alone or open a sentence.
"""

from dataclasses import replace
from fractions import Fraction
from itertools import pairwise

import regex

from llm_foundry.shared.answers.language import AnswerLanguage
from llm_foundry.shared.answers.notation import FUNCTION_NAMES, MATH_SPAN, SHORT_UNITS, is_math
from llm_foundry.shared.answers.numbers import NumberMatch, find_numbers, normalize_math
from llm_foundry.shared.answers.replies import AmbiguousAnswer, ModelReply, pick_unquoted, strip_steps
from llm_foundry.shared.answers.text import compile_phrases, fold, split_words

_CALCULATION = regex.compile(r"\(*+-?\d[\d.,]*+\)*+(?: ?[-+*×·÷/:x^%] ?\(*+-?\d[\d.,]*+\)*+)++ ?=")
_FUNCTION = regex.compile(r"(?<=\p{L}{3} ?)\([\d.,; ]++\) ?=")  # gcd(12, 18) =
_APPROXIMATION = regex.compile(r"(?<=/\d{1,20}) {0,3}\(?≈ {0,3}-?\d++[.,]\d++\)?")  # of a fraction
_PAIR = regex.compile(r"(?:.*=)?\W*[(\[][-\d. ]++,[\d.]++[ °]*+[)\]]\W*")  # (100,101) is an interval
_LIST_GAP = regex.compile(r"[^\p{L}=≈→]*")
_LEFT_SIDE = regex.compile(r"(?r)(?<!\p{L})([-+*/^()\d ]*[a-z]\b[-+*/^()\dx ]*)=[ =]*\Z")

# In LaTeX a unit is written in \text, and other letters are variables. An exponent such as that of 1.5e3 is neither.
_UNIT_LETTER = regex.compile(r"(?<=[\d}](?:\\[,;: ]|[~ ])*)\\(?:text|mathrm|mbox)\{ ?[a-df-hjl-wz]\}")
_VARIABLES = regex.compile(
    rf"""(?<=\d(?:\\,|\ )*) \\(?:mathbf|boldsymbol)\ ?\{{[a-z]\}}
       | \\(?:text|math|mbox)[a-z]*+\ ?\{{[^{{}}]*+\}} (*SKIP)(*FAIL)
       | (?: (?<=\.\d+|\b1) e[-+]?\d | (?<=\d) e(?:\d|[-+]\d\d) ) (*SKIP)(*FAIL)
       | (?<![\\\p{{L}}]) (?!(?:{SHORT_UNITS}|and|or|mod)\b) (?: [a-z]{{2,3}} | (?<=[\d}}]\ *)[a-z] ) \b (?![^=]*+=)""",
    regex.VERBOSE,
)
# What ends the formula around a number: a word, a unit, an equals sign or the end of a clause.
_BOUNDARY = regex.compile(
    rf"""(?<![\\\p{{L}}]) (?!(?:{FUNCTION_NAMES}|pi|[xyz]{{2,3}})(?!\p{{L}}))
         (?: (?<=\d) (?:{SHORT_UNITS}|[a-z]{{4,}}+|[mglsh]) (?!\p{{L}})
           | (?<!\d) (?: [a-z]++'[a-z]++ | \p{{L}}[\p{{L}}\p{{M}}]++ | (?:[a-z]\.){{2}} | [ap]\.m )
           | (?<=\d\ +|°\ ?|/) [mglshcfkvwjt] \b
           | (?<!\S) (?: [aeio](?=\ +\p{{L}}{{2}}) | (?<![-+*×·÷/^]\ *)[aeo](?=\ +\d) | \(?[a-e]\)(?=\ ) )
           | [^\P{{L}}a-z\p{{Greek}}] | [μω]\p{{L}}?\b )
       | (?<![!<>])= | [≈→⇒∴\n] | [.?।:](?=\s)""",
    regex.VERBOSE,
)
_NOTATION = regex.compile(r"[a-z\p{Greek}\d\p{No}\p{Sm}\\^*·_⌊⌋⌈⌉]")
_ENGLISH_MODIFIERS = ["factorial", "trillion", "lakh", "crore", "and a half", "to the power"]  # in every language
_OPERATION_IN_WORDS = regex.compile(
    r"(?:\broot(?: of)?|\braiz(?: \w+)? de|\w*wurzel(?: aus| von)?|\b(?:factorial|half) of|\btwice) *\Z"
)


def extract_number(reply: ModelReply, percent: bool = False, variable: str = "") -> tuple[Fraction, set[str]]:
    """Return the reply's number, and the forms in which it writes that. Raises `NoAttempt`.

    With `percent` the answer counts per cent. If not, 25% is a quarter. `variable` is what the question asks for.
    """
    forms: dict[Fraction, set[str]] = {}

    def read(statement: str) -> Fraction | None:
        if found := _read_number(statement, reply, percent, variable):
            forms.setdefault(found[0], set()).add(found[1])
        return found[0] if found else None

    value = replace(reply, text=strip_steps(reply.text)).extract_answer(read)
    return value, forms[value]


def _read_number(statement: str, reply: ModelReply, percent: bool, variable: str) -> tuple[Fraction, str] | None:
    language = reply.language
    text = normalize_math(
        MATH_SPAN.sub(lambda span: _VARIABLES.sub("x", _UNIT_LETTER.sub(" unit", span[0])), statement)
    )
    if "^" in text:
        find_numbers(text, language)  # a power tower is too costly on either side of an equals sign
    text = _APPROXIMATION.sub("", _CALCULATION.sub("=", _FUNCTION.sub("=", text)))
    found = find_numbers(text, language)
    if not found:
        return _parse_number_word(text, reply)
    is_restated = len(found) > 1 and len({number.value for number in found}) == 1  # "3/2 or 1.5"
    if compile_phrases(language["replies.negations"]).search(text) or not is_restated:
        reply.refuse_hedges(text)
    # A formula restates the question's numbers only on the left of its one equation, or as a modulus.
    may_quote = not is_math(statement) or "(mod " in text or (text.count("=") == 1 and not regex.search(", |;", text))
    number = _pick_number(found, text, reply if may_quote else replace(reply, prompt=""))
    before, after = text[: number.start], text[number.end :]
    if number.value is None:
        raise AmbiguousAnswer("its number is malformed")
    if _is_operand(text, number) or _PAIR.fullmatch(text) or (is_math(statement) and regex.search(r"\d, +-?\d", text)):
        raise AmbiguousAnswer("its number is part of a formula")
    if is_modified(before, after, language):
        raise AmbiguousAnswer("a word changes its number, or makes it a bound")
    if variable and (left := _LEFT_SIDE.search(before[-40:])) and left[1].strip("( ") != variable:
        raise AmbiguousAnswer("it gives the value of something else")
    if not percent and after.lstrip().startswith(("%", *map(fold, language["numbers.percent"]))):
        return number.value / 100, "percent"
    is_copied = number.form in ("fraction", "power") and text[number.start : number.end] in normalize_math(reply.prompt)
    return number.value, "copied" if is_copied else number.form


def is_modified(before: str, after: str, language: AnswerLanguage) -> bool:
    """Tell whether the words around a value make it another, as "million" and "more than" do."""
    modifiers = compile_phrases([*language["numbers.modifiers"], *_ENGLISH_MODIFIERS], ["s", "th", "ths"])
    bounds = (fold(bound).partition("{n}") for bound in language["numbers.bounds"])
    return bool(
        modifiers.match(after.lstrip())
        or modifiers.fullmatch("".join(before.split()[-1:]))
        or _OPERATION_IN_WORDS.search(before[-40:])
        or any(before.endswith(lead) and after.startswith(trail) for lead, _, trail in bounds)
    )


def _is_operand(text: str, number: NumberMatch) -> bool:
    """Tell whether any notation stands between a number and the words, equals signs or full stops around it."""
    boundaries = [each.span() for each in _BOUNDARY.finditer(text)]
    left = text[max((end for _, end in boundaries if end <= number.start), default=0) : number.start]
    right = text[number.end : min((start for start, _ in boundaries if start >= number.end), default=len(text))]
    left = regex.sub(r"^ *\+$|^ *[\d.,/]++ \($", "", left)  # a sign, or the same value in another form
    return bool(_NOTATION.search(left + right) or left.endswith(("-", "/", "/ ")) or right.startswith(("!", ")!")))


def _parse_number_word(text: str, reply: ModelReply) -> tuple[Fraction, str] | None:
    """Read a small number's name, alone or opening a sentence. "One" opens too many to count there."""
    language = reply.language
    names = {fold(name): value for value, each in enumerate(language["numbers.names"]) for name in each.split("|")}
    first, *rest = split_words(text) or [""]
    if first not in names:
        return None
    is_unclear = names[first] == 1 or names.keys() & rest or compile_phrases(language["numbers.modifiers"]).search(text)
    return None if rest and (is_unclear or reply.has_hedge(text)) else (Fraction(names[first]), "decimal")


def _pick_number(found: list[NumberMatch], text: str, reply: ModelReply) -> NumberMatch:
    def given() -> list[Fraction | None]:
        return [number.value for number in find_numbers(normalize_math(fold(reply.prompt)), reply.language)]

    value = pick_unquoted([number.value for number in found], given)
    place = max(place for place, number in enumerate(found) if number.value == value)
    for one, other in pairwise(found[max(place - 1, 0) : place + 2]):
        if one.value != other.value and _LIST_GAP.fullmatch(text[one.end : other.start]):
            raise AmbiguousAnswer("it lists several numbers")
    return found[place]
