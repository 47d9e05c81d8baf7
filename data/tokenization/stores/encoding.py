"""The stage that turns records into a token store, one shard per unit."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any

import numpy as np

from llm_foundry.data.tokenization.stores.migration import plan_with_legacy_settings
from llm_foundry.shared.chats.encoder import ChatEncoder, EncodedChat
from llm_foundry.shared.chats.templates import read_template
from llm_foundry.shared.flags import InputOptions, OutputOptions, TaskOptions
from llm_foundry.shared.inputs.conversations import Fields, refuse_pair
from llm_foundry.shared.inputs.records import Record, read_records, to_number
from llm_foundry.shared.models.text_encoder import Ids, get_text_encoder
from llm_foundry.shared.models.tokenizer import (
    adds_bos,
    get_bos_eos_ids,
    get_vocab_size,
    hash_vocabulary,
    load_tokenizer,
    serialize_backend,
)
from llm_foundry.shared.record_stage import (
    BATCH_CHARS,
    BATCH_RECORDS,
    RecordPlan,
    UnitOutput,
    map_records,
    plan_records,
)
from llm_foundry.shared.stages.manifest import find_manifest
from llm_foundry.shared.stages.output_dir import OutputDir
from llm_foundry.shared.tokens.shards import CLUSTER_SIZE, ShardWriter, get_token_bytes
from llm_foundry.shared.utils.batching import batch_by_size
from llm_foundry.shared.utils.errors import BadChat, UserError
from llm_foundry.shared.utils.files import digest
from llm_foundry.shared.utils.logs import log
from llm_foundry.shared.utils.seeds import hash_content

Scores = dict[str, list[float | None]]
"""For each key, every document's score."""


@dataclass(frozen=True)
class EncodingOptions:
    """Settings of encode.py."""

    tokenizer: str
    bos: bool | None = None
    eos: bool = True
    max_length: int | None = None
    stride: int = 0
    overlong: str | None = None
    chat_template: str | None = None
    tags_as_tokens: bool = False
    thinking: bool | None = None
    keep_scores: list[str] | None = None

    @property
    def score_keys(self) -> list[str]:
        return sorted({*(self.keep_scores or ())} - {CLUSTER_SIZE})


def encode(reading: InputOptions, out: OutputOptions, tasks: TaskOptions, options: EncodingOptions) -> None:
    tokenizer = load_tokenizer(options.tokenizer)
    spec: dict[str, Any] = {"hash": hash_vocabulary(tokenizer), "vocab_size": get_vocab_size(tokenizer)}
    prefix, suffix = _get_bos_eos(tokenizer, options)
    backend = serialize_backend(tokenizer)
    template = read_template(options.chat_template) if options.chat_template else None
    window = _get_window_size(options, len(prefix + suffix))
    chats = ChatEncoder.of(tokenizer, backend, template, options.tags_as_tokens)
    encoder = ShardEncoder(np.array(prefix, np.uint32), np.array(suffix, np.uint32), window, options, chats)
    settings = {
        "tokenizer": digest(backend),
        "prefix": prefix,
        "suffix": suffix,
        "max_length": options.max_length,
        "stride": options.stride,
        "overlong": options.overlong,
        "chat_template": digest(chats.template.source),
    } | ({"tags_as_tokens": True} if options.tags_as_tokens else {})
    settings |= {} if options.thinking is None else {"thinking": options.thinking}
    scores = {"score_keys": options.score_keys} if options.score_keys else {}
    plan = plan_with_legacy_settings(
        out.output,
        any(not shard.with_suffix(".ds.keys").exists() for shard in out.output.glob("data/*.ds")),
        encoder.chats,
        lambda more: plan_records(out.script, settings | scores | more, reading, out, [options.tokenizer]),
    )
    if tasks.executor != "local" and not (reading.download_only or find_manifest(out.output)):
        _try_first_chats(plan, encoder)
    token_bytes = get_token_bytes(spec["vocab_size"])
    entries: dict[str, Any] = {"tokenizer": spec, "token_bytes": token_bytes, "seq_len": options.max_length} | scores
    if plan.earlier:  # split.py counts among these, so that an append moves no document to the other side
        entries["first_documents"] = plan.earlier.get("first_documents", plan.earlier["counts"]["documents"])
    writer = partial(ShardOutput, token_bytes=token_bytes, tokenizer_hash=spec["hash"])
    map_records(plan, encoder, out, tasks, writer, _warn_of_missing_scores, batched=True, kind="tokens", **entries)


def _warn_of_missing_scores(_: OutputDir, counts: dict[str, Any]) -> None:
    for key, count in counts.get("without_score", {}).items():
        log.warning(f"--keep-scores {key}: {count:,} of {counts['written']:,} records have no such number.")


def _try_first_chats(plan: RecordPlan, encoder: "ShardEncoder") -> None:
    """Meet a template that does not fit the input before any job is queued."""
    for record in (each for unit in plan.units[:1] for each in islice(read_records(unit, plan.reading, None), 200)):
        with suppress(BadChat):
            if record.fields:
                encoder.encode_examples(record.fields)


def _get_bos_eos(tokenizer: Any, options: EncodingOptions) -> tuple[list[int], list[int]]:
    """Return the ids before and after each document."""
    bos, eos = get_bos_eos_ids(tokenizer)
    wants_bos = adds_bos(tokenizer, or_cls=True) if options.bos is None else options.bos
    for name, wanted, marker in (("bos", wants_bos, bos), ("eos", options.eos, eos)):
        if wanted and marker is None:
            raise UserError(f"--tokenizer {options.tokenizer} has no {name.upper()} token. Pass --no-{name}.")
    return [bos] if wants_bos and bos is not None else [], [eos] if options.eos and eos is not None else []


def _get_window_size(options: EncodingOptions, markers: int) -> int | None:
    """Return how many tokens of text a window holds."""
    if options.max_length is None:
        if options.stride or options.overlong:
            raise UserError("--stride and --overlong say what to do with long documents, so each needs --max-length.")
        return None
    if options.max_length - markers <= options.stride:
        raise UserError(f"--max-length must exceed --stride plus the {markers} special token(s) of a window.")
    return options.max_length - markers


class ShardOutput(UnitOutput):
    """A unit's output as a shard of a token store."""

    def __init__(self, folder: OutputDir, name: str, keep_rejected: str, token_bytes: int, tokenizer_hash: str) -> None:
        super().__init__(folder, name, keep_rejected)
        self._shard = self.enter_context(ShardWriter(folder, name, token_bytes, tokenizer_hash))

    def write_documents(self, documents: list[tuple[Ids, Any]], keys: list[int], scores: Scores) -> None:
        self._shard.write([ids for ids, _ in documents], [mask for _, mask in documents], keys, scores)

    def reject_with_warning(self, record: Record, reason: str, *details: str) -> None:
        if details and not self.rejected[reason]:
            log.warning(f"Record {record.id} is rejected as {reason}: {details[0]}.")
        self.reject(record, reason)

    def counts(self) -> dict[str, Any]:
        return super().counts() | {"documents": self._shard.documents, "tokens": self._shard.tokens}


@dataclass(frozen=True)
class ShardEncoder:
    """Tokenizes one unit's records into a shard."""

    prefix: Ids
    suffix: Ids
    window: int | None
    options: EncodingOptions
    chats: ChatEncoder

    def __call__(self, records: Iterator[Record], output: UnitOutput) -> None:
        texts = get_text_encoder(self.chats.text_backend)
        for batch in batch_records(records):
            documents: list[tuple[Ids, Any]] = []
            keys: list[int] = []
            scores: Scores = {key: [] for key in (CLUSTER_SIZE, *self.options.score_keys)}
            for record, ids in zip(batch, texts.encode([record.text for record in batch]), strict=True):
                try:
                    chat = record.fields
                    documents += self._encode_text(ids, output) if chat is None else self._encode_chat(chat, output)
                    keys += [hash_content(record.plain_text().encode())] * (len(documents) - len(keys))
                    for key, values in scores.items():
                        values += [_read_score(record, key, output)] * (len(documents) - len(values))
                    output.written += 1
                    if self.chats.has_typed_tags(record.fields or record.text):
                        output.totals["with_typed_tags"] += 1
                except BadChat as problem:
                    output.apply(ShardOutput.reject_with_warning, record, *problem.args)
            output.apply(ShardOutput.write_documents, documents, keys, scores)

    def _encode_text(self, ids: Ids, output: UnitOutput) -> list[tuple[Ids, None]]:
        if not len(ids):
            raise BadChat("empty")
        windows, stride = [ids], self.options.stride
        if self.window and len(ids) > self.window:
            if self.options.overlong == "drop":
                raise BadChat("too_long")
            starts = range(0, 1 if self.options.overlong else len(ids) - stride, self.window - stride)
            windows = [ids[start : start + self.window] for start in starts]
            output.totals.update(["truncated"] if self.options.overlong else [])
        return [(np.concatenate([self.prefix, window, self.suffix]), None) for window in windows]

    def _encode_chat(self, chat: Fields, output: UnitOutput) -> list[tuple[Ids, Any]]:
        examples, most = self.encode_examples(chat), self.options.max_length
        if most and any(len(ids) > most for ids, _ in examples):
            if self.options.overlong != "truncate":
                raise BadChat("too_long")
            examples = [EncodedChat(ids[:most], trained[:most]) for ids, trained in examples if trained[:most].any()]
            if not examples:
                raise BadChat("no_answer", "--max-length cuts all of its answers off")
            output.totals["truncated"] += 1
        output.totals.update(conversations=1, answer_tokens=sum(int(trained.sum()) for _, trained in examples))
        output.totals.update(["split_by_answer"] if len(examples) > 1 else [])
        return [(np.array(ids, np.uint32), trained) for ids, trained in examples]

    def encode_examples(self, chat: Fields) -> list[EncodedChat]:
        refuse_pair(chat)
        if (thinking := self.options.thinking) is not None:
            chat = chat | {"chat_template_kwargs": {"enable_thinking": thinking} | chat.get("chat_template_kwargs", {})}
        return self.chats.probed.encode(chat)


def _read_score(record: Record, key: str, output: UnitOutput) -> float | None:
    if key == CLUSTER_SIZE:  # read from every record, so without the search for other spellings
        # After minhash.py, FineWeb-2's own size has a `_`. It counted copies that the new one never saw.
        return max(filter(None, (to_number(record.metadata.get(name)) for name in (key, f"{key}_"))), default=None)
    if (score := record.number(key)) is None:
        output.tables["without_score"][key] += 1
    return score


def batch_records(records: Iterator[Record]) -> Iterator[list[Record]]:
    return batch_by_size(records, lambda record: len(record.plain_text()), BATCH_CHARS, BATCH_RECORDS)
