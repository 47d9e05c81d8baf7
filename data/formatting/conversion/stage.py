"""The conversion stage: rows in, standard records out, perhaps through a user's parser and into subsets."""

import math
import re
from collections.abc import Iterator
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

from llm_foundry.data.formatting.conversion.parquet import ParquetOutput
from llm_foundry.data.formatting.conversion.shards import GzipBlockOutput, ShardLimit, write_shards
from llm_foundry.data.formatting.conversion.user_parser import UserParser
from llm_foundry.shared.flags import InputOptions, OutputOptions, TaskOptions
from llm_foundry.shared.inputs.discovery import discover_inputs
from llm_foundry.shared.inputs.records import MalformedRecord, Record, get_field, read_records, to_record
from llm_foundry.shared.inputs.rows import normalize_key
from llm_foundry.shared.inputs.units import plan_units
from llm_foundry.shared.record_stage import UnitOutput, Writer, map_records, plan_records
from llm_foundry.shared.stages.manifest import find_manifest
from llm_foundry.shared.stages.output_dir import OutputDir
from llm_foundry.shared.tokens.counter import TokenCounter
from llm_foundry.shared.utils.errors import UserError
from llm_foundry.shared.utils.files import digest
from llm_foundry.shared.utils.logs import log
from llm_foundry.shared.utils.seeds import is_held_out

_UNROUTED = "default"
_LONGEST_NAME = 120
_MOST_RAISED_SHARE = 0.05  # a small language needs the rest to train on
_SPLIT_FILES = "A plain text file is one document, unless --split-text is paragraph or line."


@dataclass(frozen=True)
class ConversionOptions:
    """Settings of convert.py and stratify.py."""

    parser: str | None = None
    parser_config: str | None = None
    format: str = "jsonl"
    by: str | None = None
    shard_size: int | None = None
    """In MiB."""
    shard_tokens: int | None = None
    tokenizer: str | None = None
    sample: float | None = None
    min_sample: int = 0
    seed: int = 0

    def get_shard_limit(self) -> ShardLimit | None:
        if self.shard_size and self.shard_tokens:
            raise UserError("Give either --shard-size or --shard-tokens.")
        most = self.shard_tokens or (self.shard_size or 0) << 20
        return ShardLimit(most, in_tokens=bool(self.shard_tokens)) if most else None


def convert_records(reading: InputOptions, out: OutputOptions, tasks: TaskOptions, options: ConversionOptions) -> None:
    if options.parser_config and not options.parser:
        raise UserError("--parser-config needs --parser.")
    if options.min_sample:
        options = replace(options, sample=_raise_share(options, reading, out))
    parser = UserParser.load(options.parser, options.parser_config) if options.parser else None
    settings: dict[str, Any] = {"format": options.format, "by": options.by}
    settings["parser"] = parser and [parser.identity, parser.config]
    counter = TokenCounter.of(options.tokenizer)
    settings |= counter.settings() | ({"sample": options.sample, "seed": options.seed} if options.sample else {})
    if limit := options.get_shard_limit():
        if out.append:
            raise UserError("Shards are cut anew from the whole output, so they do not go with --append.")
        settings["shard_tokens" if limit.in_tokens else "shard_bytes"] = limit.most
    # A parser sees rows as they are, since it may be what makes them records.
    given = replace(reading, expects="rows") if parser else reading
    plan = plan_records(out.script, settings, given, out, contents=parser.contents() if parser else None)
    parquet = options.format == "parquet"
    writer: Writer = ParquetOutput if parquet else UnitOutput
    if limit:
        writer = partial(GzipBlockOutput, limit=limit)

    def finish(folder: OutputDir, counts: dict[str, Any]) -> None:
        if problem := _explain_empty(counts, options):
            folder.clear_work()  # so that the corrected command needs no --overwrite
            folder.prepare()
            raise UserError(problem)
        if limit:
            write_shards(plan, folder, tasks, limit.most, parquet)

    converter = _Converter(parser, options, reading, counter)
    batched = parser is None or parser.is_shipped  # a user's may remember the rows that it has seen
    map_records(plan, converter, out, tasks, writer, finish, batched, kind="records")


def _raise_share(options: ConversionOptions, reading: InputOptions, out: OutputOptions) -> float:
    """Return the share for --min-sample. Only the first input counts, so adding others keeps the sample."""
    if not options.sample:
        raise UserError("--min-sample needs --sample.")
    if out.append:
        raise UserError("With --append, the share must stay. Give the manifest's as --sample, and no --min-sample.")
    manifest = find_manifest(Path(first := reading.input[0]).expanduser())
    if not (records := manifest and manifest.get("counts", {}).get("written")):
        own = replace(reading, input=[first], expects="rows")
        units, enough = plan_units(discover_inputs(own, out), own), math.ceil(2 * options.min_sample / options.sample)
        records = sum(1 for _ in islice((each for unit in units for each in read_records(unit, own, None)), enough))
        whole_files = own.split_text == "file" and all(unit.parts[0].source.format == "text" for unit in units)
        if whole_files and 0 < records * _MOST_RAISED_SHARE < 1:
            raise UserError(f"{first} is {records} document(s), too few to draw a sample from. {_SPLIT_FILES}")
    share = min(float(f"{options.min_sample / max(records, 1):.2g}"), _MOST_RAISED_SHARE)
    if share <= options.sample:
        return options.sample
    log.info(f"{first} has {records:,} records, so --min-sample raises --sample to {100 * share:g}%.")
    return share


def _explain_empty(counts: dict[str, Any], options: ConversionOptions) -> str | None:
    if counts["rejected"].get("no_value") == counts["read"] > 1:
        return f"No record has a value for '{options.by}' (--by)."
    if not counts["written"] and (records := counts["rejected"].get("not_sampled")):
        advice = f"Give more documents. {_SPLIT_FILES}" if options.min_sample else "Give a larger share."
        return f"--sample {options.sample} drew none of the {records:,} record(s). {advice}"
    return None


def to_folder_name(value: Any) -> str:
    """Return a value as a name that is safe on any file system, and that no other value gets."""
    text = str(int(value)) if isinstance(value, float) and value.is_integer() else str(value)
    name = re.sub(r"^[.-]|[^\w.+=-]", lambda char: "".join(f"%{byte:02X}" for byte in char[0].encode()), text)
    return name if len(name.encode()) <= _LONGEST_NAME else f"{name[: _LONGEST_NAME // 4]}~{digest(text)}"


@dataclass(frozen=True)
class _Converter:
    parser: UserParser | None
    options: ConversionOptions
    reading: InputOptions
    counter: TokenCounter

    def __call__(self, records: Iterator[Record], output: UnitOutput) -> None:
        for found in records:
            subset, record = self._apply_parser(found) if self.parser else (None, found)
            if record is None:
                output.reject(self._to_record(found), "dropped_by_parser")
                continue
            if self.options.sample and not is_held_out(record.plain_text(), self.options.sample, self.options.seed):
                output.rejected["not_sampled"] += 1  # only counted, since they are nearly the whole input
                continue
            if self.options.by and (subset := self._get_subset_value(record, found)) in (None, ""):
                output.reject(record, "no_value")
                continue
            if subset is None and self.parser and self.parser.subsets is not None:
                subset = _UNROUTED
            output.totals.update(self.counter.note(record))
            output.write(record, None if subset in (None, "") else to_folder_name(subset))

    def _get_subset_value(self, record: Record, found: Record) -> Any:
        by = self.options.by or ""
        value = get_field(record.to_row(), by)
        value = get_field(found.to_row(), by) if value is None else value  # the parser may have dropped it
        if isinstance(value, dict | list):
            kind = type(value).__name__
            raise UserError(f"The '{by}' (--by) of record {record.id} is a {kind}, and no single value.")
        return value

    def _copy_row(self, found: Record) -> dict[str, Any]:
        row = deepcopy(found.fields or {})
        has_id = normalize_key(self.reading.id_key) in map(normalize_key, row)
        return row if has_id else row | {self.reading.id_key: found.id}

    def _apply_parser(self, found: Record) -> tuple[Any, Record | None]:
        assert self.parser
        subset, row = self.parser(self._copy_row(found), found.id)
        try:
            return subset, None if row is None else to_record(row, found.id, self.reading)
        except MalformedRecord as problem:
            raise UserError(f"{self.parser.path} returned no record for {found.id}: {problem}.") from None

    def _to_record(self, found: Record) -> Record:
        """Return a dropped row as a record, even if only the parser could have made it one."""
        try:
            return to_record(self._copy_row(found), found.id, self.reading)
        except MalformedRecord:
            return Record(found.id, "", {"row": found.fields})
