"""Records: the standard form of a document, and reading rows as them. A bad row is reported, never dropped.

A field whose name is taken in `metadata` gets `_` appended. A missing id becomes FILE/UNIT/NUMBER.
"""

import base64
import datetime
import functools
import json
import math
import re
import unicodedata
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from llm_foundry.shared.inputs.conversations import has_prompt_form, is_conversation, normalize_keys, read_conversation
from llm_foundry.shared.inputs.options import InputOptions
from llm_foundry.shared.inputs.rows import DamagedFile, UnparsedRow, normalize_key
from llm_foundry.shared.inputs.units import FilePart, Unit, count_lines_before, damage_error, read_rows
from llm_foundry.shared.utils.config import MAX_NESTING
from llm_foundry.shared.utils.errors import BadChat, UserError
from llm_foundry.shared.utils.logs import log

_WARNINGS_PER_UNIT = 5
# Thousands that are grouped by one mark, and decimals after another.
_GROUPED_NUMBER = re.compile(r"[-+]?[1-9]\d{0,2}([ ,.'’])\d{3}(?:\1\d{3})*(?:(?!\1)[.,]\d+)?")
_HOPELESS_START = 1000  # with this many bad rows and no good one, the rest of the file is not read
_PARTS_OF_A_PAIR = ["prompt", "completion", "chosen", "rejected"]


@dataclass(slots=True)
class Record:
    """One document or conversation, as every stage reads and writes it."""

    id: str
    text: str
    metadata: dict[str, Any]
    fields: dict[str, Any] | None = None
    """Of a record that is no plain text, such as a conversation. They stand at the top level, in place of `text`."""

    def plain_text(self) -> str:
        """Return the text, or all that a chat's turns say, think and call, or a prompt with its answers."""
        if self.fields is None:
            return self.text
        keys = ["messages"] if isinstance(self.fields.get("messages"), list) else _PARTS_OF_A_PAIR
        return "\n".join(text for key in keys for text in _collect_text(self.fields.get(key)))

    def number(self, key: str) -> float | None:
        return to_number(get_field(self.to_row(), key))

    def annotate(self, values: dict[str, Any]) -> None:
        """Add to the metadata. A value that was there under such a name stays, with a `_` after it."""
        for holder in (self.metadata, self.fields or {}):
            _merge_metadata(self.metadata, {f"{key}_": holder.pop(key) for key in values if key in holder})
        self.metadata |= values

    def to_row(self) -> dict[str, Any]:
        body = {"text": self.text} if self.fields is None else self.fields
        return {"id": self.id, **body, "metadata": self.metadata}

    def to_line(self) -> bytes:
        return json.dumps(self.to_row(), ensure_ascii=False, separators=(",", ":")).encode() + b"\n"


def _collect_text(part: Any) -> list[str]:
    if isinstance(part, list):
        return [text for each in part for text in _collect_text(each)]
    if isinstance(part, dict):  # a turn, or a piece of its content
        content = next(filter(None, (get_field(part, key) for key in ("content", "value", "text"))), "")
        calls = [json.dumps(part["tool_calls"], ensure_ascii=False)] if part.get("tool_calls") else []
        return _collect_text([part.get("reasoning_content"), content, calls])
    return [part] if isinstance(part, str) else []


def get_field(row: dict[str, Any], key: str) -> Any:
    """Return a row's value for a name, which is its own field's or else one in its metadata."""
    for holder in (row, row.get("metadata")):
        if isinstance(holder, dict) and (found := _find_key(holder, key)) and holder[found] is not None:
            return holder[found]
    return None


def to_number(value: Any) -> float | None:
    """Return a value as a finite float, or None. A table holds numbers as text, perhaps with a decimal comma."""
    try:
        number = float(_normalize_number(value) if isinstance(value, str) else value)
    except (TypeError, ValueError, OverflowError):
        return None
    return number if math.isfinite(number) else None


def _normalize_number(text: str) -> str:
    text = unicodedata.normalize("NFKC", text).strip()  # for full-width digits and no-break spaces
    if re.fullmatch(r"[-+]?[1-9]\d{0,2},\d{3}", text):
        _warn_of_comma()
    elif (grouped := _GROUPED_NUMBER.fullmatch(text)) and not re.fullmatch(r"[-+]?\d+\.\d+", text):
        text = text.replace(grouped[1], "")
    return text.replace(",", ".")


@functools.cache
def _warn_of_comma() -> None:
    log.warning("A number such as 1,200 is read as 1.2. If its comma groups thousands, save the table without those.")


Reject = Callable[[Record, str], None]
"""Takes a record that goes no further, and the reason."""


class MalformedRecord(Exception):
    """A row cannot become a record, for the reason given."""


def read_records(
    unit: Unit, options: InputOptions, reject: Reject | None, advance: Callable[[float], None] = lambda share: None
) -> Iterator[Record]:
    """Stream a unit's records. Bad rows go to `reject`, with a warning, or silently nowhere."""
    for record, reason in read_with_reasons(unit, options, advance, warn=reject is not None):
        if reason is None:
            yield record
        elif reject:
            reject(record, reason)


def read_with_reasons(
    unit: Unit, options: InputOptions, advance: Callable[[float], None], warn: bool = True
) -> Iterator[tuple[Record, str | None]]:
    """Stream all of a unit's rows as records, a bad one with the reason to reject it."""
    reader, done, total = _UnitReader(unit, options, warn), 0, max(unit.size, 1)

    def advance_part(share: float) -> None:
        advance((done + share * part.size) / total)

    for part in unit.parts:
        yield from reader.records(part, advance_part)
        done += part.size
    reader.check_tolerance()


@dataclass
class _UnitReader:
    unit: Unit
    options: InputOptions
    warns: bool
    read: int = 0
    bad: int = 0
    first_problem: str = ""

    def records(self, part: FilePart, advance: Callable[[float], None]) -> Iterator[tuple[Record, str | None]]:
        source, options = part.source, self.options
        row = first_row = part.select[0] if part.select else 0
        place = f"{source.name}/{self.unit.name}"
        try:
            for line, fields in read_rows(part, options, advance):
                default_id = f"{place}/{row}"
                row, self.read = row + 1, self.read + 1
                try:
                    record = to_record(fields, default_id, options)
                except MalformedRecord as problem:
                    raw = Record(default_id, _raw_text(fields), {})
                    self._note_malformed(part, line + count_lines_before(part), raw, str(problem))
                    yield raw, "malformed"
                    continue
                if self.bad == self.read - 1:  # the first good record
                    if self.bad:  # held back until now, so that a wrong flag gets one message only
                        self._warn(f"{self.first_problem}. The first {self.bad} record(s) are rejected.")
                    if record.id == default_id and options.id_key != InputOptions.id_key:
                        missing = f"a field '{options.id_key}' (--id-key)"
                        self._warn(f"{source.location} starts without {missing}, so ids are made up.")
                yield record, None
        except DamagedFile as damage:
            if not options.skip_damaged:
                raise damage_error(part, damage) from None
            self._warn(f"{source.location} is damaged after {row - first_row:,} records ({damage}). The rest is lost.")
            where = {"file": source.name, "records_before": row, "error": str(damage)}
            yield Record(f"{place}/{row}", "", where), "damaged_file"
        else:
            if row == 0 and part.span is None:
                self._warn(f"{source.location} is empty.")

    def check_tolerance(self) -> None:
        share = self.options.max_malformed
        if self.bad == self.read > 0 and share < 1:
            raise UserError(f"No record is readable in {self.first_problem}.")
        if self.bad > max(share * self.read, 1 if share else 0):
            raise UserError(
                f"{self.bad:,} of {self.read:,} records are malformed, first in {self.first_problem}. "
                f"Repair the input, or raise --max-malformed from {share}."
            )

    def _note_malformed(self, part: FilePart, line: int, record: Record, problem: str) -> None:
        self.bad += 1
        place = f"{part.source.location}, {'row' if part.source.format in ('parquet', 'arrow') else 'line'} {line}"
        place = part.source.location if part.source.format == "pdf" else place
        self.first_problem = self.first_problem or f"{place}: {problem}"
        record.metadata = {"file": part.source.name, "line": line, "error": _escape(problem)}
        if self.bad <= _WARNINGS_PER_UNIT and self.bad < self.read:
            self._warn(f"{place}: {problem}. The record is rejected.")
        if self.bad == self.read == _HOPELESS_START:
            self.check_tolerance()

    def _warn(self, message: str) -> None:
        if self.warns:
            log.warning(message)


def to_record(fields: dict[str, Any] | UnparsedRow, default_id: str, options: InputOptions) -> Record:
    """Make a row the kind of record that the stage expects. Raises `MalformedRecord`."""
    if isinstance(fields, UnparsedRow):
        _check_text(fields.text)
        raise MalformedRecord(fields.problem)
    if options.expects == "text" and (record := _read_standard(fields, options)):
        return record
    id_key = _find_key(fields, options.id_key)
    given_id = to_json_value(fields[id_key]) if id_key else None
    record_id = default_id if given_id in (None, "") else str(given_id)
    if options.expects == "rows":
        return Record(record_id, "", {}, to_json_value(fields))
    others = {key: value for key, value in fields.items() if key != id_key}
    metadata = dict(others.pop("metadata")) if isinstance(others.get("metadata"), dict) else {}
    text_key = _find_key(fields, options.text_key)
    has_text = options.expects != "conversations" and text_key is not None and isinstance(fields[text_key], str)
    if options.accepts_conversations:
        talk = normalize_keys(others)
        if options.expects == "any" and text_key is None and has_prompt_form(talk):
            return _with_own_fields(record_id, talk, metadata)
        if is_conversation(talk, has_text):
            try:
                return _with_own_fields(record_id, read_conversation(to_json_value(talk)), metadata)
            except BadChat as problem:
                raise MalformedRecord(problem.args[1]) from None
    keys = ", ".join(list(fields)[:20])
    if options.expects == "conversations":
        raise MalformedRecord(f"it has neither a chat nor a preference pair, but: {keys}")
    if text_key is None:
        raise MalformedRecord(f"there is no field '{options.text_key}' (set --text-key to one of: {keys})")
    if not isinstance(text := fields[text_key], str):
        found = "null" if text is None else type(text).__name__
        raise MalformedRecord(f"the field '{text_key}' (--text-key) holds {found} instead of text")
    others.pop(text_key, None)
    return Record(record_id, _check_text(text), _merge_metadata(to_json_value(metadata), to_json_value(others)))


def _read_standard(fields: dict[str, Any], options: InputOptions) -> Record | None:
    """A short cut for a row in the form that stages write, which most are."""
    given_id, text, metadata = fields.get(options.id_key), fields.get(options.text_key), fields.get("metadata")
    has_no_other = len(fields) == 2 + isinstance(metadata, dict) and options.id_key != options.text_key
    if not (has_no_other and given_id and isinstance(given_id, str) and isinstance(text, str)):
        return None
    return Record(_check_text(given_id), _check_text(text), to_json_value(metadata) if len(fields) == 3 else {})


def _with_own_fields(record_id: str, fields: dict[str, Any], metadata: dict[str, Any]) -> Record:
    clashes = {key: fields[key] for key in ("id", "metadata") if fields.get(key) is not None}
    own = {key: value for key, value in fields.items() if key not in ("id", "metadata")}
    return Record(record_id, "", to_json_value(_merge_metadata(metadata, clashes)), to_json_value(own))


def _merge_metadata(metadata: dict[str, Any], columns: dict[str, Any]) -> dict[str, Any]:
    for key, value in columns.items():
        while key in metadata and metadata[key] != value:  # a column named like a metadata key: keep both
            key += "_"
        metadata[key] = value
    return metadata


def _find_key(fields: dict[str, Any], wanted: str) -> str | None:
    if wanted in fields:
        return wanted
    return next((key for key in fields if normalize_key(key) == normalize_key(wanted)), None)


def _check_text(text: str) -> str:
    if not text.isascii():
        try:
            text.encode()
        except UnicodeEncodeError as error:
            if 0xDC80 <= (code := ord(text[error.start])) <= 0xDCFF:
                advice = "for another encoding, use --encoding, such as cp1252"
                raise MalformedRecord(
                    f"byte 0x{code & 0xFF:02X} is not valid in the file's encoding ({advice})"
                ) from None
            raise MalformedRecord(f"U+{code:04X} is half of a surrogate pair") from None
    return text


def to_json_value(value: Any, depth: int = 0) -> Any:
    """Return a value that any JSON reader takes. Arrow and users' parsers have types that JSON lacks."""
    if isinstance(value, str):
        return _check_text(value)
    if value is None or isinstance(value, int):
        return value
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if depth > MAX_NESTING:
        raise MalformedRecord(f"it is nested more than {MAX_NESTING} levels deep")
    if isinstance(value, dict):
        return {_check_text(str(key)): to_json_value(item, depth + 1) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [to_json_value(item, depth + 1) for item in value]
    if isinstance(value, set | frozenset):  # whose own order changes from run to run
        items = [to_json_value(item, depth + 1) for item in value]
        return sorted(items, key=None if all(isinstance(item, int | float) for item in items) else str)
    if hasattr(value, "tolist"):  # arrays, tensors and their scalars
        return to_json_value(value.tolist(), depth + 1)
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    return value.isoformat() if isinstance(value, datetime.date | datetime.time) else str(value)


def _raw_text(fields: dict[str, Any] | UnparsedRow) -> str:
    if isinstance(fields, UnparsedRow):
        return _escape(fields.text)
    try:
        return _escape(json.dumps(fields, ensure_ascii=False, default=str))
    except RecursionError:
        return ""


def _escape(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()
