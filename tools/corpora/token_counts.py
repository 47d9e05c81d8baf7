"""The stage that counts tokens as encode.py would make them, and keeps only the sums."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from llm_foundry.data.tokenization.stores.encoding import batch_records
from llm_foundry.data.tokenization.stores.migration import plan_with_legacy_settings
from llm_foundry.shared.chats.encoder import ChatEncoder
from llm_foundry.shared.chats.templates import read_template
from llm_foundry.shared.flags import InputOptions, OutputOptions, TaskOptions
from llm_foundry.shared.inputs.conversations import Fields, list_chats
from llm_foundry.shared.inputs.discovery import discover_inputs
from llm_foundry.shared.inputs.records import Record
from llm_foundry.shared.models.text_encoder import get_text_encoder
from llm_foundry.shared.models.tokenizer import hash_vocabulary, load_tokenizer, serialize_backend
from llm_foundry.shared.record_stage import UnitOutput, map_records, plan_records
from llm_foundry.shared.stages.decision import find_stored_job
from llm_foundry.shared.stages.manifest import find_manifest
from llm_foundry.shared.utils.errors import BadChat
from llm_foundry.shared.utils.files import digest
from llm_foundry.shared.utils.formatting import format_table
from llm_foundry.shared.utils.logs import redact

_SUMS = ("documents", "bytes", "tokens")


def count_tokens(
    reading: InputOptions, out: OutputOptions, tasks: TaskOptions, name: str, template: str | None
) -> None:
    inputs = discover_inputs(reading, out)
    tokenizer = load_tokenizer(name)
    backend = serialize_backend(tokenizer)
    chats = ChatEncoder.of(tokenizer, backend, read_template(template) if template else None)
    settings = {"tokenizer": digest(backend), "chat_template": digest(chats.template.source)}
    settings["inputs"] = digest([found.identities for found in inputs])  # which files are summed together
    plan = plan_with_legacy_settings(
        out.output,
        "contents" not in (find_stored_job(out.output) or {}),
        chats,
        lambda more: plan_records(out.script, settings | more, reading, out, [name], inputs),
    )
    owners = {id(source): str(number) for number, found in enumerate(inputs) for source in found.sources}
    counter = _Counter(chats, {unit.name: owners[id(unit.parts[0].source)] for unit in plan.units})
    map_records(plan, counter, out, tasks, batched=True, kind="counts", tokenizer={"hash": hash_vocabulary(tokenizer)})
    if manifest := find_manifest(out.output):
        counts = manifest["counts"]
        rows = [
            [redact(spec), *(counts[f"{what}_by_input"].get(str(number), 0) for what in _SUMS)]
            for number, spec in enumerate(reading.input)
        ]
        print(format_table([["input", *_SUMS], *rows, ["total", *(counts[what] for what in _SUMS)]]))


@dataclass(frozen=True)
class _Counter:
    chats: ChatEncoder
    input_of: dict[str, str]

    def _count_chats(self, fields: Fields) -> int:
        return sum(len(example.ids) for chat in list_chats(fields) for example in self.chats.probed.encode(chat))

    def __call__(self, records: Iterator[Record], output: UnitOutput) -> dict[str, Any]:
        texts, size, tokens = get_text_encoder(self.chats.text_backend), 0, 0
        for batch in batch_records(records):
            for record, ids in zip(batch, texts.encode([record.text for record in batch]), strict=True):
                try:
                    tokens += len(ids) if record.fields is None else self._count_chats(record.fields)
                except BadChat as problem:
                    output.reject(record, problem.args[0])
                    continue
                size += len(record.plain_text().encode())
                output.written += 1
        sums = dict(zip(_SUMS, (output.written, size, tokens), strict=True))
        return sums | {f"{what}_by_input": {self.input_of[output.name]: count} for what, count in sums.items()}
