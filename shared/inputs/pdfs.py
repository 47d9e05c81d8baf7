"""A PDF file as one row, by PDFium. It reads the text that the file holds, and recognises none in pictures."""

import io
import re
from collections.abc import Iterator
from contextlib import closing
from typing import Any, BinaryIO

from llm_foundry.shared.inputs.rows import MAX_RECORD_CHARS, DamagedFile, Row, UnparsedRow
from llm_foundry.shared.utils.errors import first_line

_TAIL_BYTES = 4096
# Lines end in CRLF, and a hyphen that breaks a word becomes U+0002, together with its line's end.
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f]")


def read_pdf(file: BinaryIO, name: str, text_key: str) -> Iterator[Row]:
    import pypdfium2

    file.seek(max(file.seek(0, io.SEEK_END) - _TAIL_BYTES, 0))
    if b"%%EOF" not in file.read():  # PDFium would repair it in silence, without its last pages
        raise DamagedFile("it does not end as a PDF file does")
    try:
        with closing(pypdfium2.PdfDocument(file)) as document:
            pages, title = list(_pages(document)), document.get_metadata_value("Title")
    except pypdfium2.PdfiumError as error:
        if error.err_code not in (pypdfium2.raw.FPDF_ERR_PASSWORD, pypdfium2.raw.FPDF_ERR_SECURITY):
            raise DamagedFile(first_line(error)) from None
        yield 1, UnparsedRow("", "it is locked with a password")
        return
    if not any(pages):
        yield 1, UnparsedRow("", "it holds no text; a scan needs OCR first")
        return
    about = {"file": name, "title": title or None, "pages": len(pages), "pages_without_text": pages.count("")}
    yield 1, {text_key: "\n\n".join(filter(None, pages))} | about


def _pages(document: Any) -> Iterator[str]:
    size = 0
    for page in document:
        with closing(page):
            text = page.get_textpage().get_text_bounded()
        if (size := size + len(text)) > MAX_RECORD_CHARS:
            raise DamagedFile(f"it holds more than {MAX_RECORD_CHARS:,} characters")
        yield _CONTROLS.sub("", text).strip()
