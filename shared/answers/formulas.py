"""The formula in a statement, in one spelling: LaTeX without words, units, spaces or local number formats.

Math-Verify has a normaliser of its own. It would read 2,5 as a set, drop the s of 2s as a unit, and take 9% and
9_4 for 9. It also rounds decimals to six places.
"""

import unicodedata
from collections.abc import Callable

import regex

from llm_foundry.shared.answers.language import AnswerLanguage
from llm_foundry.shared.answers.notation import FUNCTION_NAMES, MATH_SPAN, SHORT_UNITS
from llm_foundry.shared.answers.numbers import expand_repeating, format_number, parse_decimal, to_plain_scripts
from llm_foundry.shared.answers.numeric import is_modified
from llm_foundry.shared.answers.replies import AmbiguousAnswer, ModelReply
from llm_foundry.shared.answers.text import compile_phrases, fold

_Rules = list[tuple[regex.Pattern[str], str | Callable[[regex.Match[str]], str]]]


def _compile(*rules: tuple[str, str | Callable[[regex.Match[str]], str]]) -> _Rules:
    return [(regex.compile(pattern), replacement) for pattern, replacement in rules]


def _apply(rules: _Rules, text: str) -> str:
    for pattern, replacement in rules:
        text = pattern.sub(replacement, text)
    return text


def _reverse_chain(found: regex.Match[str]) -> str:
    return "".join({">": "<", r"\ge ": r"\le "}.get(part, part) for part in reversed(found.groups()))


_COMMANDS = {"×": "cdot", "·": "cdot", "⋅": "cdot", "√": "sqrt", "∛": "sqrt[3]", "∞": "infty", "±": "pm", "∓": "mp"}
_COMMANDS |= {"≤": "le", "≥": "ge", "≠": "ne", "≈": "approx", "∪": "cup", "∈": "in", "∅": "emptyset", "ℝ": "mathbb{r}"}
_ARGUMENT = r"(?P<braced>\{(?:[^{}]|(?&braced))*+\})"
_BRACKETED = r"(?P<round>\((?P<inner>(?:[^()]|(?&round))*+)\))"

_TYPOGRAPHY = _compile(
    (r"[−–]", "-"),
    (r"[÷⁄]|\\div\b", "/"),
    (r"(?<=[\d)}]|\b[a-z])(?:\*\*| \*\* )(?=[(\d])", "^"),
    (r"(?<=[\w)}!])(?:\*| \* )(?=[-\w(\\])", "×"),
    (r"[*`]", ""),
    (f"[{''.join(_COMMANDS)}]", lambda sign: f"\\{_COMMANDS[sign[0]]} "),
    (r"[α-ω]", lambda letter: f"\\{unicodedata.name(letter[0]).split()[-1].lower().replace('lamda', 'lambda')} "),
    (r"[½¼¾⅓⅔]", lambda part: r" \frac{{{}}}{{{}}}".format(*unicodedata.normalize("NFKC", part[0]).split("⁄"))),
    (
        rf"(?<![\\\p{{L}}])({FUNCTION_NAMES}|pi|infty)(?!\p{{L}})(?![^{{}}]*+(?<=\\(?:text|mbox)\{{[^{{}}]*)\}})",
        r"\\\1",
    ),
    (r"\\(?:text|operatorname|mathrm)\{ ?\\?(sin|cos|tan|log|ln) ?\}", r"\\\1 "),
    (r"(?<![\\\p{L}])inf(?:inity)?\b", r"\\infty"),
    (r"(?<=\d)(?:, ?\\! *|\{,\})(?=\d)", "‚"),  # a comma that is part of its number
    (r"(?<=\d)\\,(?=\d{3}(?!\d))", ""),
    (r"\\(?:mathbf|boldsymbol|boxed|bm) ?\{([^{}]*+)\}", r"\1"),
    (
        r"(\\\\)(?:\[[\d.]+\w\w\])?|\\[!,;: ]|\\q?quad|~|\\phantom ?(?:\{[^{}]*+\}|.)",
        lambda found: f"{found[1] or ''} ",
    ),
    (r"\\(?:left|right|[bB]igg?[lr]?|displaystyle|rm)(?![a-z])|\\\$|[€£₹৳]", " "),
)
_TEXT = regex.compile(r"\\(?:text[a-z]*+|mbox|mathrm|mathit) ?\{([^{}]*+)\}")
_OPERATOR = r"(?:[-+=^_/<>]|\\(?:cdot|times|pm))"
_WORD_IN_TEXT = regex.compile(r"(?<![\\\p{L}])(?:\p{L}[\p{L}\p{M}'.]*[\p{L}\p{M}]|[^\P{L}a-z]|(?<= )[eoy](?= ))\p{M}*+")
_WORD_IN_MATH = regex.compile(
    rf"""\\(?:begin|end)\{{[a-z]++\}} (*SKIP)(*FAIL) | ⟦[^⟧]*+⟧ (*SKIP)(*FAIL)
       | (?<![\\\p{{L}}\d_^]|{_OPERATOR}\ *|\}}) (?:[a-z]{{4,}}+|and|or|(?<=[\d}}]\ +|\\pi\ +)(?:{SHORT_UNITS}))\b
       | [^\P{{L}}a-z][\p{{L}}\p{{M}}]*+""",
    regex.VERBOSE,
)
_WORD_IN_PROSE = regex.compile(
    rf"""\\(?:begin|end)\{{[a-z]++\}} (*SKIP)(*FAIL) | ⟦[^⟧]*+⟧ (*SKIP)(*FAIL)
       | (?<![\\\p{{L}}\d}})]) (?: \p{{L}}[\p{{L}}\p{{M}}']{{3,}}+ | [ap]\.m | [^\P{{L}}a-z][\p{{L}}\p{{M}}]*+
           | (?<!{_OPERATOR}\ *|[{{(]) (?: \p{{L}}[\p{{L}}\p{{M}}]++ | (?<!\S)[aeo](?=\ +[\w\\$(]) )
             (?![\d(\\]|\ *(?:[+^_=<>]|-\ )|[-/]\S) )
       | (?<=[\d}})]) (?:{SHORT_UNITS})\b""",
    regex.VERBOSE,
)
_UNITS = regex.compile(r"(?<=[^\s⟧,;(=.:]\ *)(?:[ /-]*+⟦[^⟧]*+⟧(?:\^\{?[23]\}?|/[a-z]\b)?\.?)++(?= *(?:[,;)\]]|\Z))")
_LATEX = _compile(
    (r"\\[dtc]frac", r"\\frac"),
    (r"\\[dt]binom", r"\\binom"),
    (r"\\times", r"\\cdot"),
    (r"\\leq(?:slant)?|<=", r"\\le "),
    (r"\\geq(?:slant)?|>=", r"\\ge "),
    (r"\\neq", r"\\ne "),
    (r"\\in\b", "="),
    (r"\\langle|⟨", "("),
    (r"\\rangle|⟩", ")"),
    (r"\\colon\b|\{:\}", ":"),
    (r"\\[lr]?vert\b", "|"),
    (r"\\varnothing|\\\{ *\\\}", r"\\emptyset"),
    (r"\\mathbb ?\{r\}", r"(-\\infty,\\infty)"),
    (r"(?<=[(\[,] *)\+ *(?=\\infty)", ""),
    (
        r"(?s)[(\[] *\\begin\{(?:array\} *\{[lcr ]++|matrix)\}(.*?)\\end\{\w++\} *[)\]]",
        r"\\begin{pmatrix}\1\\end{pmatrix}",
    ),
    (r"\{bmatrix\}", "{pmatrix}"),
    (r"(?<![\w}^] *)\{(\w++)\}(?=_)", r"\1"),
    (r"^([^<>,]+?)(>|\\ge )([^<>,]+?)(>|\\ge )([^<>,]+)$", _reverse_chain),
    (r"\\\\ *(?=\\end)", ""),
    (r"\^ *(?:\\circ|\{ *\\circ *\})|\\degree", "°"),
    (r"\\%", "%"),
    (r"^ *(?:\\approx|=|:)|\(?\\approx *-?[\d.,]++\)? *$", ""),
    (r"\\cbrt", r"\\sqrt[3]"),
    (rf"\\abs{_BRACKETED}", r"|\g<inner>|"),
    *[(rf"(\\sqrt(?:\[\d+\])?|\^) *{_BRACKETED}", r"\1{\g<inner>}")] * 3,  # nested ones, too
    (r"(\\sqrt(?: *\[\d+\])?+|[_^]) *(-?\d++(?:\.\d++)?|[a-z]|\\(?!frac|sqrt)[a-z]++)", r"\1{\2}"),
    (r"(\\frac|\\binom) *([a-z\d]|\\(?!sqrt)[a-z]++)", r"\1{\2}"),
    *[(rf"((?:\\frac|\\binom) *{_ARGUMENT}) *(?P<last>[a-z\d]|\\(?!sqrt)[a-z]++)", r"\1{\g<last>}")] * 2,
    (r"\{([^{}]++)\\over\b([^{}]++)\}", r"\\frac{\1}{\2}"),
    (r"\{([^{}]++)\\choose\b([^{}]++)\}", r"\\binom{\1}{\2}"),
)
_NUMBER = regex.compile(r"\d{1,3}(?: \d{3}(?!\d))++(?:[.,]\d++)?|\d++(?:[.,‚]\d++)*+|\.\d++")
_EXACT = _compile(
    (r"(?<![\d.])(\d++)(?| *\\frac *\{ *(\d++) *\} *\{ *(\d++) *\}| +(\d++)/(\d++))", r"(\1+\\frac{\2}{\3})"),
)
_SPACES = regex.compile(r"(?<=\\[a-z]+|\d)\s++(?=(?<=\d\s+)\d|(?<=[a-z]\s+)[a-z])|(\s++)")


def read_formula(statement: str, reply: ModelReply, lead_in: bool = True) -> str | None:
    """Return the one formula or list of formulas in a folded statement. With `lead_in`, words may come before it."""
    language = reply.language
    if regex.fullmatch(r"[a-z]{1,3}", words := read_words(statement)) and not regex.search(
        r"\w\W+\w", _unwrap(statement)
    ):
        return words  # a product, or the name of a line or an option
    text = _mark_words(_apply(_TYPOGRAPHY, to_plain_scripts(expand_repeating(statement))), language).strip(" \n.,।")
    if reply.has_hedge(" ".join(regex.findall("⟦([^⟧]*)⟧", text))):
        raise AmbiguousAnswer("it hedges")
    for units in _UNITS.finditer(text):
        if is_modified("", regex.sub("[⟦⟧]", "", units[0]), language) or regex.search(r"⟦[ap]\.?m⟧", units[0]):
            return None
    lead, _, text = _UNITS.sub("", text).rpartition("⟧")
    if lead:
        lead = regex.sub("[⟦⟧]", "", lead)
        if not lead_in or is_modified(f"{lead} ", "", language):
            return None
        if not {*regex.findall(r"\d+", lead)} <= {*regex.findall(r"\d+", fold(reply.prompt))}:
            raise AmbiguousAnswer("it names several answers")
    text = _apply(_EXACT, _localize_numbers(_apply(_LATEX, text.strip(" \n.,")), language))
    text = _SPACES.sub(lambda gap: "" if gap[1] else " ", text).replace(";", ",")
    if not regex.search(r"\\(?:sin|cos|tan|cot|sec|csc)", text):
        text = text.replace("°", "")
    is_whole = len(regex.findall(r"[(\[{]", text)) == len(regex.findall(r"[)\]}]", text))
    is_formula = regex.search(r"[a-z\d]", text) and not regex.search(r"\.(?!\d)|\d \d|^[,+=]?$|[-+=]$", text)
    return text if is_whole and is_formula else None


def read_words(statement: str) -> str:
    """Return a folded statement as an answer in words is compared: without markup, spaces or a full stop."""
    return str(regex.sub(r"[\s\"“”]|\.(?!\d)|।", "", _unwrap(statement)))


def _unwrap(statement: str) -> str:
    return str(regex.sub(r"\\[()\[\]]|[${}]", "", _TEXT.sub(r"\1", _apply(_TYPOGRAPHY, statement))))


def _mark_words(text: str, language: AnswerLanguage) -> str:
    """Put each word in ⟦ ⟧, and drop the marks of LaTeX's text and maths. A list's "and" or "or" becomes a comma."""

    def mark_text(found: regex.Match[str]) -> str:
        is_unit = regex.fullmatch(r" *[a-df-hj-z](?:/[a-z]+)?", found[1]) and regex.search(
            r"(?:[\d}°]|\\pi|\\circ) *$", found.string[: found.start()]
        )
        return f"⟦{found[1].strip()}⟧" if is_unit else str(_WORD_IN_TEXT.sub(r"⟦\g<0>⟧", found[1]))

    text, parts, end = _TEXT.sub(mark_text, text), [], 0
    for span in MATH_SPAN.finditer(text):
        inner = span[0].strip("$") if span[0].startswith("$") else span[0][2:-2]
        parts.append(_WORD_IN_PROSE.sub(r"⟦\g<0>⟧", text[end : span.start()] + "$")[:-1])
        parts.append(_WORD_IN_MATH.sub(r"⟦\g<0>⟧", inner).replace("\n", " "))
        end = span.end()
    text = regex.sub(r"\$|\\[()\[\]](?<!\\\\.)", " ", "".join(parts) + _WORD_IN_PROSE.sub(r"⟦\g<0>⟧", text[end:]))
    percent = compile_phrases(language["numbers.percent"]).pattern
    text = regex.sub(rf"⟦{percent}⟧|⟦per⟧ ⟦cent⟧", "%", text)
    joints = [language["replies.alternatives"][0], "or"]
    if not regex.search(r"[<>]|\\[lg]e", text):  # "x > 1 and x < 2" is no list of ranges
        joints += [language["writing.and_word"], "and"]
    return str(regex.sub(rf",? *⟦{compile_phrases(joints).pattern}⟧", ", ", text))


def _localize_numbers(text: str, language: AnswerLanguage) -> str:
    """Write each number with a decimal point and no grouping. The commas that remain separate items."""

    def convert(number: regex.Match[str]) -> str:
        before = text[: number.start()]
        in_brackets = len(regex.findall(r"[(\[]|\\\{", before)) > len(regex.findall(r"[)\]]|\\\}", before))
        in_fraction = regex.search(r"(?<!\\)\{[^{}]*$", before)
        separates = in_brackets and not in_fraction and not regex.search(r";|,\s", text)  # as in (1,250)
        value = None if separates and "," in number[0] else parse_decimal(number[0].replace("‚", ","), language)
        if value is not None:
            return format_number(value)
        return ",".join(_localize_numbers(part, language) for part in number[0].split(",")) if "," in number[0] else "."

    return str(_NUMBER.sub(convert, text))
