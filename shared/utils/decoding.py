"""The encoding of a user's file: that of its byte-order mark, UTF-8, or else chardet's guess.

Only the first 4 MiB count. A file that is ASCII that far, or UTF-8 with damaged bytes, stays UTF-8, and its bad records
are malformed. The guess is among the usual encodings, and any other needs --encoding.
"""

import codecs
import re

AUTO = "auto"
UTF8 = "utf-8"
SAMPLE_BYTES = 4 << 20
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",  # before UTF-16's, with which it begins
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}
# What spreadsheets, editors and web sites write. Among all that it knows, chardet errs twice as often on short text.
_CANDIDATES = (
    *("ascii", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be", "cp850", "cp866", "cp874", "koi8-r", "koi8-u"),
    *("gb18030", "big5hkscs", "cp932", "euc_jis_2004", "iso2022_jp_2", "cp949", "mac-roman", "mac-cyrillic"),
    *(f"cp{number}" for number in range(1250, 1259)),
    *(f"iso8859-{number}" for number in (1, 2, 5, 6, 7, 9)),
)
_ASCII_LINES = re.compile(rb"^[\t\r -~]*\n", re.MULTILINE)
# Twenty UTF-8 characters with only ASCII between them, which no other encoding writes by chance.
_UTF8_PASSAGE = re.compile(
    rb"(?<![\x80-\xff])(?:(?:[\xc2-\xdf][\x80-\xbf]|[\xe0-\xef][\x80-\xbf]{2}|\xf0[\x80-\xbf]{3})[\0-\x7f]*+){20}"
)


def detect_bom(head: bytes) -> str | None:
    return next((encoding for mark, encoding in _MARKS.items() if head.startswith(mark)), None)


def detect_encoding(head: bytes) -> str:
    """Return the encoding of a file, given all of it or at least its first `SAMPLE_BYTES`.

    Damaged UTF-8 stays UTF-8, as which its bad bytes get reported. chardet would take all of it for another encoding.
    """
    if marked := detect_bom(head):
        return marked
    if head.isascii():
        if b"\0" not in head and b"\x1b$" not in head:  # UTF-16 and ISO-2022 can do without the eighth bit
            return UTF8
    elif _is_valid_utf8(head) or is_mostly_decoded(head.decode(errors="replace")) or has_utf8_passage(head):
        return UTF8
    import chardet  # no part of the trainer's core

    # It judges only the first kilobytes, so those must not be lines that read the same in every encoding.
    sample = _ASCII_LINES.sub(b"", head)
    found = chardet.detect(sample, include_encodings=_CANDIDATES, prefer_superset=True, no_match_encoding=None)
    guess = codecs.lookup(found["encoding"] or UTF8).name
    return UTF8 if head.isascii() and guess == "cp1252" else guess  # which is its superset of ASCII


def _is_valid_utf8(head: bytes) -> bool:
    try:
        codecs.utf_8_decode(head, "strict", len(head) < SAMPLE_BYTES)  # a sample may end inside a character
    except UnicodeDecodeError:
        return False
    return True


def is_mostly_decoded(text: str) -> bool:
    """Tell whether no fewer characters beyond ASCII were decoded than replaced. One damaged one leaves up to three."""
    replaced = text.count("\ufffd")
    decoded = len(text) - len(text.encode("ascii", "ignore")) - replaced
    return decoded > 0 and decoded + 2 >= replaced


def has_utf8_passage(content: bytes) -> bool:
    return bool(_UTF8_PASSAGE.search(content))
