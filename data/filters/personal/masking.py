"""Replacing the personal data in a text by placeholders, and leaving every other character as it is.

Full-width signs and the digits of all scripts count. Many other figures look like personal data, so the text around one
decides:

- Four numbers with dots stay beside a currency, a unit, or a word such as "version". If they are as small as a
  section's (8.1.1.2), they are masked only in a URL or after a word such as "IP". So about one public address in 500
  stays where nothing announces it, and a bare sum such as 2.150.100.200 is masked.
- A phone number needs seven digits. Without its country code, it must be valid where the language is official or mainly
  spoken, and follow a word such as "Tel." or be written as that country writes them.
- A card number stays inside a URL, a sum or a table of figures, unless "card" or an expiry date marks it there.
- A mailbox's name in Chinese, Japanese or Thai letters is the run of one script before the @. So a neighbouring word
  can go with it, or a part in another script can stay.

Stock datatrove masks only ASCII e-mail addresses and IPv4 addresses, whatever stands around them. Its placeholders
depend on earlier documents, while ours start anew in each.
"""

import functools
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from datatrove.pipeline.formatters import PIIFormatter

from llm_foundry.data.filters.personal.accounts import find_cards, find_ibans
from llm_foundry.data.filters.personal.context import Span
from llm_foundry.data.filters.personal.emails import find_emails
from llm_foundry.data.filters.personal.ips import find_ips
from llm_foundry.data.filters.personal.phones import find_phones, find_regions
from llm_foundry.shared.inputs.rows import normalize_key

_IPV6_PLACEHOLDER = "2001:db8::1"  # reserved for documentation
# Other forms of digits, letters, signs, spaces and dashes. Japanese types its vowel mark for a dash between digits.
_VARIANT = re.compile(r"[\d\uff01-\uff5e\ufe6b\xa0\u2007\u2009\u202f\u3000\u2010-\u2013\u2212ー](?<![0-9])(?<!\Dー)")
_MAY_BE_PERSONAL = re.compile(r"[\d@\uff20\ufe6b]")
_URL = re.compile(r"https?://\S+")
_IDENTIFIER = re.compile(r"(\w+_)?(url|id)|source|dump|date|file|file_path")


@functools.lru_cache(maxsize=1024)
def _is_identifier(key: str) -> bool:
    return bool(_IDENTIFIER.fullmatch(normalize_key(key).rstrip("_")))


class Masker:
    """Masks some kinds of personal data. `language` decides which national forms of phone numbers are known.

    E-mail and IPv4 addresses take the placeholders of datatrove's block `stock` in turn, from the first in each text.
    """

    def __init__(self, kinds: Sequence[str], language: str = "", stock: PIIFormatter | None = None) -> None:
        stock = stock or PIIFormatter()
        self._placeholders = {"emails": stock.emails_replacer.replacements, "ips": stock.ip_replacer.replacements}
        finders: dict[str, Callable[[str], Iterable[Span]]] = {
            "emails": find_emails,
            "ips": functools.partial(find_ips, is_wanted=stock.ip_replacer.validator),
            "ibans": find_ibans,
            "cards": find_cards,
            "phones": functools.partial(find_phones, regions=find_regions(language)),
        }
        self._finders = {kind: find for kind, find in finders.items() if kind in kinds}

    def find(self, text: str) -> list[tuple[int, int, str]]:
        """Return the start, end and kind of each match, in order. Of two that overlap, the first and longest stays."""
        plain = text if text.isascii() else _VARIANT.sub(_to_ascii, text)
        found = [(start, end, kind) for kind, find in self._finders.items() for start, end in find(plain)]
        apart: list[tuple[int, int, str]] = []
        for match in sorted(found, key=lambda match: (match[0], -match[1])):
            if not apart or match[0] >= apart[-1][1]:
                apart.append(match)
        return apart

    def mask(self, text: str) -> tuple[str, Counter[str]]:
        """Return the masked text, and how many of each kind it had, without an earlier stage's placeholders."""
        parts, turns, counts, done = [], Counter[str](), Counter[str](), 0
        for start, end, kind in self.find(text):
            parts += [text[done:start], self._make_placeholder(text[start:end], kind, turns[kind])]
            turns[kind] += 1
            if text[start:end] not in self._placeholders.get(kind, ()):
                counts[kind] += 1
            done = end
        return "".join([*parts, text[done:]]), counts

    def mask_metadata(self, value: Any, counts: Counter[str]) -> Any:
        """Return metadata with its strings masked, and add to `counts`. What identifies a document stays."""
        if isinstance(value, dict):
            return {key: it if _is_identifier(key) else self.mask_metadata(it, counts) for key, it in value.items()}
        if isinstance(value, list):
            return [self.mask_metadata(each, counts) for each in value]
        if isinstance(value, str) and _MAY_BE_PERSONAL.search(value) and not _URL.fullmatch(value):
            value, found = self.mask(value)
            counts.update(found)
        return value

    def _make_placeholder(self, found: str, kind: str, number: int) -> str:
        if kind == "ips" and ":" in found:
            return _IPV6_PLACEHOLDER
        if placeholders := self._placeholders.get(kind):
            return str(placeholders[number % len(placeholders)])
        kept = 2 if kind == "ibans" else 0  # its country
        return found[:kept] + "".join("0" if char.isalnum() and char != "ー" else char for char in found[kept:])


def _to_ascii(match: re.Match[str]) -> str:
    """Return one character for one, so that places stay the same."""
    if match[0].isdecimal():
        return str(int(match[0]))
    return plain if (plain := unicodedata.normalize("NFKC", match[0])).isascii() else "-"
