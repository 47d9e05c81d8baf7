"""Grading against the ground truth. Only spelling may differ: nothing is searched for inside a sentence.

Letter case, repeated spaces and trailing punctuation are ignored, and lists and objects are compared item by item.
Numbers are compared by value, to 12 digits unless both are whole. They may have a decimal comma, grouping, an exponent,
one fraction bar, and a currency or percent sign.
"""

import json
import re
import unicodedata
from fractions import Fraction
from typing import Any

_RELATIVE_TOLERANCE = Fraction(1, 10**12)  # what sums of floats lose, relative to their size
_MAX_NUMBER_CHARS = 4000
# Full-width forms. NFKC would also turn 2² into 22.
_TO_ASCII = {code + 0xFEE0: code for code in range(0x21, 0x7F)} | {ord("−"): ord("-")}
_AMOUNT = re.compile(r"(?P<sign>[-+]?) ?(?P<currency>r\$|us\$|[$€£₹৳])? ?(?P<number>.+?) ?(?P<unit>[%$€£])?")


def is_correct(answer: Any, truth: Any, decimal_mark: str) -> bool:
    """Compare two JSON values. `decimal_mark` decides texts such as 1.234, which can be read in two ways."""
    if isinstance(answer, list | dict) or isinstance(truth, list | dict):
        answer, truth = _parse_json(answer), _parse_json(truth)
        if type(answer) is not type(truth) or len(answer) != len(truth):
            return False
        if isinstance(truth, dict):
            return all(key in answer and is_correct(answer[key], truth[key], decimal_mark) for key in truth)
        return all(is_correct(*pair, decimal_mark) for pair in zip(answer, truth, strict=True))
    if _normalize(answer) == _normalize(truth):
        return True
    given, wanted = _parse_amount(answer, decimal_mark), _parse_amount(truth, decimal_mark)
    if given is None or wanted is None or (given[1] and wanted[1] and given[1] != wanted[1]):
        return False
    is_exact = given[0].denominator == wanted[0].denominator == 1
    return abs(given[0] - wanted[0]) <= (0 if is_exact else _RELATIVE_TOLERANCE * abs(wanted[0]))


def _parse_json(value: Any) -> Any:
    """Return the value in JSON text, as a table's cell holds a list, or else the value itself."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        return value


def _normalize(value: Any) -> str:
    text = " ".join(unicodedata.normalize("NFC", str(value)).translate(_TO_ASCII).casefold().split())
    return text.rstrip(" .,;:!?…。।") or text


def _parse_amount(value: Any, decimal_mark: str) -> tuple[Fraction, str] | None:
    """Return a number, with its currency or percent sign if it has one."""
    if type(value) in (int, float):
        return Fraction(repr(value)), ""
    if len(text := _normalize(value)) > _MAX_NUMBER_CHARS or not (match := _AMOUNT.fullmatch(text)):
        return None
    top, slash, bottom = (part.strip() for part in match["number"].partition("/"))
    number, divisor = _parse_decimal(top, decimal_mark), _parse_decimal(bottom, decimal_mark) if slash else 1
    if number is None or not divisor:
        return None
    return (-number if match["sign"] == "-" else number) / divisor, match["currency"] or match["unit"] or ""


def _parse_decimal(text: str, own_mark: str) -> Fraction | None:
    """The language's own decimal mark is tried first, and then the other."""
    for mark, group in [(".", ","), (",", ".")][:: 1 if own_mark == "." else -1]:
        grouped = rf"(?!0)(?:\d{{1,3}}(?:[ {group}]\d{{3}})+|\d\d?(?:,\d\d)+,\d{{3}})"  # or in lakhs
        if match := re.fullmatch(rf"({grouped}|\d*)(?:[{mark}](\d+))?(?<=\d)(e[-+]?\d{{1,3}})?", text):
            whole = re.sub(r"\D", "", match[1])
            return Fraction(f"{whole or 0}.{match[2] or 0}{match[3] or ''}")
    return None
