"""Spellings that readers take for the same, folded into one. Deduplication and decontamination compare the result.

This is narrower than NFKC, which also rewrites "nº", "m²" and "…", and leaves Arabic and Persian letters apart. Stored
signatures depend on these rules, so changing them needs a new `Spelling` in duplicates/signatures.py.

Folded are: the Arabic, Persian and Urdu forms of yeh, kaf and heh, and presentation forms; tatweel, Arabic and Hebrew
vowel marks, and hamza on a letter; joiners, soft hyphens and direction marks; full-width forms, ligatures and
mathematical letters; digits; Bengali khanda ta and Malayalam chillus. The parts of a Persian word may be joined or
apart, so in the Arabic script MinHash ignores spaces, and cuts after alef, dal, reh and waw. Any other text without
these spellings has stock datatrove's signature.
"""

import re
import unicodedata

import numpy as np
import regex

_VARIANTS = {
    "\N{ARABIC LETTER FARSI YEH}": "\N{ARABIC LETTER YEH}",
    "\N{ARABIC LETTER ALEF MAKSURA}": "\N{ARABIC LETTER YEH}",
    "\N{ARABIC LETTER YEH BARREE}": "\N{ARABIC LETTER YEH}",
    "\N{ARABIC LETTER KEHEH}": "\N{ARABIC LETTER KAF}",
    "\N{ARABIC LETTER SWASH KAF}": "\N{ARABIC LETTER KAF}",
    "\N{ARABIC LETTER HEH GOAL}": "\N{ARABIC LETTER HEH}",
    "\N{ARABIC LETTER HEH DOACHASHMEE}": "\N{ARABIC LETTER HEH}",
    "\N{ARABIC LETTER AE}": "\N{ARABIC LETTER HEH}",
    "\N{ARABIC LETTER TEH MARBUTA}": "\N{ARABIC LETTER HEH}",
    "\N{ARABIC LETTER TEH MARBUTA GOAL}": "\N{ARABIC LETTER HEH}",
    "\N{ARABIC LETTER ALEF WASLA}": "\N{ARABIC LETTER ALEF}",
    "\N{ARABIC TATWEEL}": "",
    "\N{ARABIC COMMA}": ",",
    "\N{ARABIC SEMICOLON}": ";",
    "\N{ARABIC QUESTION MARK}": "?",
    "\N{ARABIC PERCENT SIGN}": "%",
    "\N{ARABIC DECIMAL SEPARATOR}": ".",
    "\N{ARABIC THOUSANDS SEPARATOR}": ",",
    # Before Unicode had these letters, each was typed as a consonant, a virama and a joiner.
    "\N{BENGALI LETTER KHANDA TA}": "ত্",
    "\N{MALAYALAM LETTER CHILLU NN}": "ണ്",
    "\N{MALAYALAM LETTER CHILLU N}": "ന്",
    "\N{MALAYALAM LETTER CHILLU RR}": "ര്",
    "\N{MALAYALAM LETTER CHILLU L}": "ല്",
    "\N{MALAYALAM LETTER CHILLU LL}": "ള്",
    "\N{MALAYALAM LETTER CHILLU K}": "ക്",
}
# What is invisible, and the vowel marks that Arabic and Hebrew usually leave out.
_OPTIONAL = regex.compile(r"\p{Default_Ignorable_Code_Point}|(?=\p{Mn})[\p{Block=Arabic}\p{Block=Hebrew}]")
# The tags of Unicode's decompositions that only change a character's shape, and the blocks in which all are taken.
_SHAPES = ("<wide>", "<narrow>", "<small>", "<vertical>", "<font>", "<initial>", "<medial>", "<final>", "<isolated>")
_DECOMPOSED = regex.compile(r"[\p{Block=Arabic}\p{Block=Alphabetic_Presentation_Forms}\p{Block=Kangxi_Radicals}]")
_ARABIC = "[\u0620-\u06ff\u0750-\u077f]"
_SPACE_BESIDE_ARABIC = re.compile(f" (?:(?={_ARABIC})|(?<={_ARABIC} ))")


class _FoldingTable(dict[int, str]):
    def __missing__(self, code: int) -> str:
        char = chr(code)
        parts = unicodedata.decomposition(char).split()
        if char in _VARIANTS or _OPTIONAL.match(char):
            self[code] = _VARIANTS.get(char, "")
        elif char.isdecimal():
            self[code] = str(unicodedata.decimal(char))
        elif parts and (parts[0] in _SHAPES or _DECOMPOSED.match(char)):
            self[code] = "".join(self[int(part, 16)] for part in parts if part[0] != "<")
        else:
            self[code] = char
        return self[code]


_FOLDED = _FoldingTable()


def fold_spellings(text: str) -> str:
    """Return the text with one spelling of each letter and digit, and without invisible characters."""
    if text.isascii():
        return text
    # Few of a text's characters change, and replacing each is several times faster than `translate`.
    codes = np.frombuffer(text.encode("utf-32-le", "surrogatepass"), "<u4")
    for code in np.flatnonzero(np.bincount(codes[codes > 127])).tolist():
        if _FOLDED[code] != chr(code):
            text = text.replace(chr(code), _FOLDED[code])
    return text


def resplit_arabic(words: list[str]) -> list[str]:
    """Split folded words of the Arabic script anew, so that it does not matter where their writer typed spaces.

    The parts of a Persian word are set apart by a non-joiner, by a space or not at all. Only ignoring spaces makes the
    three equal. Pieces end at four letters that never join the next, which finds near-duplicates as often as words do.
    """
    text = _SPACE_BESIDE_ARABIC.sub("", " ".join(words))
    for letter in "\N{ARABIC LETTER ALEF}\N{ARABIC LETTER DAL}\N{ARABIC LETTER REH}\N{ARABIC LETTER WAW}":
        text = text.replace(letter, f"{letter} ")
    return text.split()
