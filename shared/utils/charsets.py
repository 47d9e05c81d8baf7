"""Detects the encoding of a user's file. Windows-1252 needs strong evidence, since any bytes decode as it."""

import codecs
import re
from typing import Any

AUTO = "auto"
MOST_JUDGED_BYTES = 64 << 20
_MOST_ASCII_BYTES = 4 << 20
_STRAY_SHARE = 0.05  # foreign names, and rare signs
_LETTERS = set("àáâãäåæçèéêëìíîïñòóôõöøœùúûüß")
# Letters that need no detector: in these places, their bytes are seldom another Windows encoding's letters.
_PLAIN_LETTERS = re.compile(
    r"[áäåéëíóöôúüß]|(?<![dfhs] )\bè\b|(\b|[tr])à\b|([ion]ù|[iorl][òè]|sì)\b|è(?=s\b|[cglmnrtv]{1,2}es?\b)"
    r"|ç(?=[aouãõ])|ã[oe]|õe|ñ(?=[aeiouáéíó])|[æø](?=[bdfgj-npr-tv])|(?<=[aeou])[ïî]|â(?=n[ct]|m|ch)|ê(?=[mn]|tr|s\b)"
)
# Signs where a writer puts them. Other encodings' letters turn into signs in the middle of words.
_SIGNS = re.compile(
    r"(?<![^\W\d])(?:[“„«»‘’¿¡£€§•]|‚(?=\w)|”(?=.{1,200}”))|[”“»«’‘€®©™°ºª²³](?![^\W\d])|(?<=l)·(?=l)"
    r"|(?<=\w)’(?=[A-Za-zàâéèêîôœ])|(?<![a-z])[–—…×·\xa0]|[–—…\xa0](?![a-z])"
)
_UNLIKE_A_WORD = re.compile(r"[À-ÿ]{4,}|(?<=[a-z])[À-ÞŒ]|(?<![A-Za-zÀ-ÿ])[À-ÿ]{3,}")
_LIKE_UTF8 = re.compile(
    rb"[\xc2-\xc5][\x80-\xbf]|[\xc6-\xdf][\x80-\xbf](?=[\xc2-\xdf])|[\xe0-\xf4][\x80-\xbf]{2}|\xe2\x80"
)
_ALSO_WESTERN = re.compile(rb"[\xe0-\xff][\x85\xa0][\x93\x94\xbb]|\xc3[\x94\xbb]")  # such as `é »`


def detect_bom(head: bytes) -> str | None:
    """Return the encoding that a file's first four bytes prove."""
    if head.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return "utf-32"
    if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    if head.startswith(codecs.BOM_UTF8):
        return "utf-8-sig"
    if len(head) >= 4 and head[:4].count(0) == 2 and head[0] != head[1]:
        return "utf-16-le" if head[0] else "utf-16-be"
    return None


def guess_encoding(stream: Any) -> str:
    """Return cp1252 for a file that is that throughout, and else utf-8, as which a bad byte gets reported."""
    content, decoder = bytearray(), codecs.getincrementaldecoder("utf-8")()
    try:
        while len(content) < _MOST_ASCII_BYTES and (block := stream.read(1 << 16)):
            content += block
            if not decoder.decode(block).isascii():
                break
        else:
            decoder.decode(b"", final=len(content) < _MOST_ASCII_BYTES)
        return "utf-8"
    except UnicodeDecodeError:
        while len(content) <= MOST_JUDGED_BYTES and (block := stream.read(1 << 20)):
            content += block
    return "cp1252" if len(content) <= MOST_JUDGED_BYTES and _is_western(bytes(content)) else "utf-8"


def _is_western(content: bytes) -> bool:
    if b"\0" in content or any(not _ALSO_WESTERN.match(found[0]) for found in _LIKE_UTF8.finditer(content)):
        return False
    # In pieces, so that one part in another encoding is not outvoted.
    return all(_reads_well(content[start : start + (1 << 16)]) for start in range(0, len(content), 1 << 16))


def _reads_well(content: bytes) -> bool:
    """The detector alone takes Macintosh and DOS text for Windows', and cannot judge a few accents."""
    text = content.decode("cp1252", "replace")
    words = _SIGNS.sub(" ", text).lower()
    stray = sum(letter not in _LETTERS for letter in re.findall(r"[^\0-\x7f]", words))
    stray += sum(map(len, _UNLIKE_A_WORD.findall(text)))
    if "\ufffd" in text or stray > _STRAY_SHARE * len(re.findall(r"[^\0-\x7f]", text)):
        return False
    if _PLAIN_LETTERS.sub("", words).isascii():
        return True
    import cchardet

    return (cchardet.detect(content)["encoding"] or "").lower() in ("windows-1252", "iso-8859-1", "iso-8859-15")
