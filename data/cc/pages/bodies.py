"""The body of an HTTP response, unpacked and decoded as a browser does it.

Chunked transfer and up to five of gzip, deflate, Brotli and zstd are undone. A body that the crawler stored unpacked is
taken as it is. A damaged one, or any other coding, is a `bad_response`. A cut body gives its first part, except in
zstd.

A byte-order mark, the header, a `meta` tag or an XML declaration names the charset, in that order and with a browser's
meaning: iso-8859-1 is Windows-1252. A bad byte becomes U+FFFD. ISO-2022-KR, ISO-2022-CN and HZ are `undecodable`.
Unlike a browser, we overrule a false declaration: UTF-8 is always read as UTF-8, and a page that is mostly invalid in
its header's charset is read by its tag, or guessed. datatrove ignores the declaration, so one stray byte can cost it
the page.
"""

import codecs
import io
import re
from typing import Any

from urllib3 import HTTPResponse
from urllib3.exceptions import DecodeError
from w3lib.encoding import (
    html_body_declared_encoding,
    html_to_unicode,
    http_content_type_encoding,
    read_bom,
    to_unicode,
)
from warcio.bufferedreaders import ChunkedDataReader

from llm_foundry.shared.utils.decoding import UTF8, detect_bom, detect_encoding, is_mostly_decoded

_MOST_CODINGS = 5
_NO_CODING = ("", "identity", "none", "chunked")
_BINARY = re.compile(rb"[\x00-\x08\x0b\x0e-\x1a\x1c-\x1f]")  # the bytes that no text has, by the MIME Sniffing Standard
_TRAILERS = re.compile(rb"(?<=\r\n0\r\n)(?:[\w-]+:[^\r\n]*+\r\n)++(?=\r\n\Z)")
_REPLACED = "\ufffd"
_DECODED_PER_STRAY_BYTE = 10  # characters beyond ASCII; no other encoding passes for UTF-8 so often


class BadBody(Exception):
    """A response's body is damaged, or packed in an unknown way."""


def unpack_body(headers: Any, body: bytes, most_bytes: int) -> bytes:
    """Undo a response's codings, and stop above `most_bytes`. What a crawler cut short gives its first part.

    Some crawlers store the unpacked body under the original headers, so text is never unpacked.
    """
    codings = [*_list_values(headers, "content-encoding"), *_list_values(headers, "transfer-encoding")]
    if "chunked" in codings:  # warcio leaves a body alone that is not, but takes trailers for a part of it
        body = ChunkedDataReader(io.BytesIO(_TRAILERS.sub(b"", body))).read()
    codings = [coding for coding in codings if coding not in _NO_CODING]
    if len(codings) > _MOST_CODINGS:
        raise BadBody
    for coding in reversed(codings):
        if len(body) > most_bytes or detect_bom(body) or not _BINARY.search(body, 0, 1024):
            break
        try:
            body = _decompress(body, "gzip" if body.startswith(b"\x1f\x8b") else coding, most_bytes + 1)
        except BadBody:
            if not body.lstrip().startswith(b"<"):  # a page may have a control character after all
                raise
    return body


def _list_values(headers: Any, name: str) -> list[str]:
    return [part.strip() for key, value in headers.headers if key.lower() == name for part in value.lower().split(",")]


def _decompress(body: bytes, coding: str, size: int) -> bytes:
    if coding not in HTTPResponse.CONTENT_DECODERS:
        raise BadBody
    response = HTTPResponse(io.BytesIO(body), {"Content-Encoding": coding}, preload_content=False)
    try:
        return response.read(size)
    except DecodeError:
        raise BadBody from None


def decode_body(body: bytes, content_type: str) -> str | None:
    """Return a page's text, in which a bad byte is U+FFFD, or None if browsers refuse its charset.

    Unlike a browser, it overrules a declaration if the page is UTF-8, or mostly invalid in the declared charset.
    """
    text = codecs.utf_8_decode(body, "replace", False)[0]  # not as final, since a crawler cuts long pages at any byte
    stray = text.count(_REPLACED) - body.count(_REPLACED.encode())
    decoded = len(text) - len(text.encode("ascii", "ignore")) - stray
    if decoded and decoded >= stray * _DECODED_PER_STRAY_BYTE:  # ASCII may be ISO-2022-JP or UTF-16
        return text.removeprefix("\ufeff")
    in_page = html_body_declared_encoding(body)
    if read_bom(body)[0] or http_content_type_encoding(content_type) or in_page:
        encoding, text = html_to_unicode(content_type, body)
        if encoding == "replacement":
            return None
        if (text := text.removesuffix(_REPLACED)).count(_REPLACED) < 2 or is_mostly_decoded(text):
            return text
        if in_page not in (None, encoding, UTF8):  # a server often says UTF-8 of all its pages
            return to_unicode(body, str(in_page)).removesuffix(_REPLACED)
    # w3lib's own guess errs more often, and takes UTF-8 with one stray byte for another encoding.
    return to_unicode(body, detect_encoding(body)).removesuffix(_REPLACED)
