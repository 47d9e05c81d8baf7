"""generate.py's workflow: one prompt for each chunk of a record, and one result for each sample of that.

A result has its record's id, or ID/CHUNK/SAMPLE if the record has several.

The metadata has source_id, chunk, sample, input (the chunk's text), model, sampling (with the request's own seed),
finish_reason, prompt_tokens, completion_tokens and reasoning. An input column with one of these names gets a final _.

A variant is drawn by --seed and the record's id, and further --samples take the next ones. Its keys fill the prompt
ahead of --fill and the columns, and go into the metadata.
"""

import asyncio
import json
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any, ClassVar

from llm_foundry.shared.flags import check_samples
from llm_foundry.shared.generation.flags import WorkflowOptions
from llm_foundry.shared.generation.stage import run_workflow
from llm_foundry.shared.generation.templates import TEXT, PromptColumns, fill, find_placeholders
from llm_foundry.shared.generation.workflow import ModelHandle, RequestKey, Workflow, WorkflowResult, gather_or_cancel
from llm_foundry.shared.inputs.records import Record
from llm_foundry.shared.serving.client import RequestFailed
from llm_foundry.shared.serving.protocol import ChatReply, Messages
from llm_foundry.shared.stages.fingerprint import settings_of
from llm_foundry.shared.utils.errors import UserError
from llm_foundry.shared.utils.seeds import derive_seed
from llm_foundry.synthetic.workflows.schemas import InvalidReply, ReplySchema

MODEL_LABELLED = {"labels": "model-labelled"}
_TEMPLATE_TOKENS = 128  # left for what a chat template adds, such as a default system prompt
_MIN_CHUNK_TOKENS = 32


@dataclass(frozen=True)
class PromptOptions:
    """The flags of generate.py that shape prompts and output records."""

    ALWAYS_RECORDED: ClassVar = ["prompt", "system_prompt", "fill", "keep_columns", "samples", "max_input_tokens"]
    ALWAYS_RECORDED += ["overlong", "schema", "write_as"]

    prompt: str = "{text}"
    system_prompt: str | None = None
    fill: list[str] | None = None
    keep_columns: list[str] | None = None
    samples: int = 1
    max_input_tokens: int = 8192
    overlong: str = "split"
    schema: str | None = None
    write_as: str = "text"
    variants: str | None = None


def generate(options: PromptOptions, run: WorkflowOptions) -> None:
    check_samples(options.samples, run.sampling.temperature)
    schema = ReplySchema(options.schema) if options.schema else None
    if options.write_as in ("labels", "row") and not (schema and schema.content.get("type") == "object"):
        raise UserError(f'--write-as {options.write_as} needs a --schema whose "type" is "object".')
    templates = [options.system_prompt or "", options.prompt]
    columns = PromptColumns.of(templates, options.fill or [], run.reading, options.keep_columns)
    variants = _parse_variants(options.variants, columns) if options.variants else [{}]
    varied = {name: "" for name in columns.names if all(name in variant for variant in variants)}
    columns = replace(columns, constants=varied | columns.constants)
    if not columns.names:
        raise UserError("--prompt uses nothing of the records. Write {text}, or another column's name in braces.")
    if options.write_as == "labels" and TEXT not in columns.names:
        raise UserError("--write-as labels needs {text} in the prompt: that is what gets the labels.")
    settings = settings_of(options) | {"schema": schema and schema.content}
    settings |= {"variants": variants} if options.variants else {}
    entries: dict[str, Any] = MODEL_LABELLED if options.write_as == "labels" else {}
    run = replace(run, reading=columns.adapt_input_options(run.reading))
    run_workflow(PromptWorkflow(options, columns, schema, variants, run.sampling.seed), settings, run, **entries)


def _parse_variants(text: str, columns: PromptColumns) -> list[dict[str, Any]]:
    try:
        variants = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise UserError(f"--variants is not valid JSON ({error}).") from None
    if not (isinstance(variants, list) and variants and all(isinstance(each, dict) for each in variants)):
        raise UserError("""--variants takes a list of objects, such as [{"style": "plain"}, {"style": "formal"}].""")
    used = [(name, value) for variant in variants for name, value in variant.items() if name in columns.names]
    if not used or any(name == TEXT or not isinstance(value, str) for name, value in used):
        raise UserError("--variants must give a string for a {NAME} of the prompt, other than {text}.")
    return variants


def _is_gym_row(record: Record) -> bool:
    fields = record.fields or {}
    return "prompt" in fields and ("verifier" in fields or "verifier_id_list" in fields)


@dataclass(frozen=True)
class PromptWorkflow(Workflow):
    """Fills the prompt from each chunk of a record, and writes the replies."""

    options: PromptOptions
    columns: PromptColumns
    schema: ReplySchema | None
    variants: list[dict[str, Any]]
    seed: int

    def validate(self, record: Record) -> str | None:
        return self.columns.validate(record)

    async def __call__(self, record: Record, model: ModelHandle) -> list[WorkflowResult]:
        values = self.columns.get_values(record)
        try:
            chunks = await self._split_text(record, values, model)
        except RequestFailed as failure:
            rejected = self.columns.make_output_record(record)
            rejected.annotate({"input": values.get(TEXT), "error": str(failure)})
            return [WorkflowResult(rejected, failure.reason)]
        requests = [(chunk, sample) for chunk in range(len(chunks)) for sample in range(self.options.samples)]
        several = len(requests) > 1
        return await gather_or_cancel(self._answer(record, chunks[at[0]], *at, several, model) for at in requests)

    async def _split_text(self, record: Record, values: dict[str, str], model: ModelHandle) -> list[dict[str, str]]:
        """Return the prompt's values for each chunk of the text."""
        options, text = self.options, values.get(TEXT, "")
        frames = (self._build_messages(self._with_text(values, "") | variant) for variant in self.variants)
        around = max(("".join(turn["content"] for turn in frame) for frame in frames), key=len)
        names = find_placeholders(f"{options.system_prompt}\n{options.prompt}")
        uses = sum(name in (TEXT, self.columns.text_key) for name in names)

        def get_token_budget(tokens_around: int) -> int:
            if model.max_prompt_tokens is None:
                return options.max_input_tokens
            left = model.max_prompt_tokens - tokens_around - _TEMPLATE_TOKENS
            return min(options.max_input_tokens, left // max(uses, 1))

        def split() -> list[str]:
            tokens = get_token_budget(model.chunker.count(around))
            if tokens < min(_MIN_CHUNK_TOKENS, options.max_input_tokens):
                return [text]  # no chunk would be of use, so the server decides
            whole = options.overlong == "drop" or _is_gym_row(record)
            chunks = (chunk for chunk in model.chunker.split(text, tokens) if chunk.strip())
            taken = list(islice(chunks, 2 if whole else 1 if options.overlong == "truncate" else None))
            if whole and len(taken) > 1:
                raise RequestFailed("too_long", f"its text has more than {tokens:,} tokens")
            return taken

        if not text or len(text.encode()) < get_token_budget(len(around.encode())):  # no token is shorter than a byte
            return [values]
        return [self._with_text(values, chunk) for chunk in await asyncio.to_thread(split)]

    def _with_text(self, values: dict[str, str], text: str) -> dict[str, str]:
        return values | {TEXT: text, self.columns.text_key: text} if TEXT in values else values

    def _build_messages(self, values: dict[str, str]) -> Messages:
        turns = {"system": self.options.system_prompt, "user": self.options.prompt}
        return [{"role": role, "content": fill(template, values)} for role, template in turns.items() if template]

    async def _answer(
        self, source: Record, values: dict[str, str], chunk: int, sample: int, several: bool, model: ModelHandle
    ) -> WorkflowResult:
        variant = self.variants[(derive_seed(self.seed, source.id, chunk) + sample) % len(self.variants)]
        messages, record = self._build_messages(values | variant), self.columns.make_output_record(source)
        record.annotate(variant)
        record.id = f"{source.id}/{chunk}/{sample}" if several else source.id
        record.annotate({"source_id": source.id, "chunk": chunk, "sample": sample, "input": values.get(TEXT)})
        try:
            key = RequestKey(f"{chunk}/{sample}", chunk, sample, self.options.samples)
            reply = await model.ask(messages, key, schema=self.schema.content if self.schema else None)
            record.text = reply.text
            record.annotate(model.get_provenance(reply) | {"reasoning": reply.reasoning})
            if reply.rejection_reason:
                return WorkflowResult(record, reply.rejection_reason)
            parsed = self.schema.parse(reply.text) if self.schema else None
        except (RequestFailed, InvalidReply) as failure:
            record.annotate({"error": str(failure)} | ({} if record.text else model.get_provenance()))
            return WorkflowResult(record, failure.reason)
        if self.schema:
            record.text = json.dumps(parsed, ensure_ascii=False)
        return WorkflowResult(self._format_output(record, source, messages, reply, parsed))

    def _format_output(
        self, record: Record, source: Record, messages: Messages, reply: ChatReply, parsed: Any
    ) -> Record:
        match self.options.write_as:
            case "labels":
                record.text = record.metadata.pop("input")
                record.annotate(parsed | MODEL_LABELLED)
            case "row":
                record.annotate({key: parsed.pop(key) for key in ("id", "metadata") if key in parsed})
                record.fields = parsed
            case "conversation":
                thought = {"reasoning_content": record.metadata.pop("reasoning")} if reply.reasoning else {}
                record.fields = {"messages": [*messages, {"role": "assistant", "content": record.text} | thought]}
            case _ if _is_gym_row(source):
                own = {key: value for key, value in (source.fields or {}).items() if key not in ("id", "metadata")}
                record.metadata = {key: value for key, value in record.metadata.items() if key not in (*own, "input")}
                record.fields = own | {"completion": record.text}
        return record
