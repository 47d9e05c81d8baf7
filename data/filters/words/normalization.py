"""datatrove's `simplify_text`, without its Python loop over every character."""

import unicodedata

from datatrove.utils.text import TextNormConfig, simplify_text

_KEEP_ACCENTS = TextNormConfig(norm_unicode_diacritics=False)


class _WithoutMarks(dict[int, int | None]):
    def __missing__(self, code: int) -> int | None:
        self[code] = None if unicodedata.category(chr(code)) == "Mn" else code
        return self[code]


_WITHOUT_MARKS = _WithoutMarks()


def simplify(text: str) -> str:
    plain: str = simplify_text(text, _KEEP_ACCENTS)
    return plain if plain.isascii() else unicodedata.normalize("NFD", plain).translate(_WITHOUT_MARKS).strip()
