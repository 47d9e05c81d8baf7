"""generate.py's workflow: one prompt for each chunk of a record, and one result for each sample of that."""

import asyncio
import json
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

from llm_foundry.shared.flags import check_samples
from llm_foundry.shared.inputs.records import Record
from llm_foundry.shared.serving.client import RequestFailed
from llm_foundry.shared.serving.protocol import Messages, Reply
from llm_foundry.shared.stages.fingerprint import settings_of
from llm_foundry.shared.utils.errors import UserError
from llm_foundry.synthetic.runner.flags import Run
from llm_foundry.synthetic.runner.stage import run_workflow
from llm_foundry.synthetic.runner.workflow import Model, Outcome, Workflow, together
from llm_foundry.synthetic.workflows.schemas import Schema, WrongReply
from llm_foundry.synthetic.workflows.templates import TEXT, Columns, fill, names_in

MODEL_LABELLED = {"labels": "model-labelled"}
_TEMPLATE_TOKENS = 128  # left for what a chat template adds, such as a default system prompt
_SMALLEST_CHUNK = 32


@dataclass(frozen=True)
class PromptOptions:
    ALWAYS_RECORDED = (
        "prompt",
        "system_prompt",
        "fill",
        "keep_columns",
        "samples",
        "max_input_tokens",
        "overlong",
        "schema",
        "write_as",
    )

    prompt: str = "{text}"
    system_prompt: str | None = None
    fill: list[str] | None = None
    keep_columns: list[str] | None = None
    samples: int = 1
    max_input_tokens: int = 8192
    overlong: str = "split"
    schema: str | None = None
    write_as: str = "text"


def generate(options: PromptOptions, run: Run) -> None:
    check_samples(options.samples, run.sampling.temperature)
    schema = Schema(options.schema) if options.schema else None
    if options.write_as in ("labels", "row") and not (schema and schema.content.get("type") == "object"):
        raise UserError(f'--write-as {options.write_as} needs a --schema whose "type" is "object".')
    templates = [options.system_prompt or "", options.prompt]
    columns = Columns.of(templates, options.fill or [], run.reading, options.keep_columns)
    if not columns.names:
        raise UserError("--prompt uses nothing of the records. Write {text}, or another column's name in braces.")
    if options.write_as == "labels" and TEXT not in columns.names:
        raise UserError("--write-as labels needs {text} in the prompt: that is what gets the labels.")
    settings = settings_of(options) | {"schema": schema and schema.content}
    entries = MODEL_LABELLED if options.write_as == "labels" else {}
    run = replace(run, reading=columns.reading(run.reading))
    run_workflow(Prompting(options, columns, schema), settings, run, **entries)


def _is_gym_row(record: Record) -> bool:
    return {"prompt", "verifier"} <= (record.fields or {}).keys()


@dataclass(frozen=True)
class Prompting(Workflow):
    options: PromptOptions
    columns: Columns
    schema: Schema | None

    def problem(self, record: Record) -> str | None:
        return self.columns.problem(record)

    async def __call__(self, record: Record, model: Model) -> list[Outcome]:
        values = self.columns.values(record)
        try:
            chunks = await self._chunks(record, values, model)
        except RequestFailed as failure:
            rejected = self.columns.kept(record)
            rejected.annotate({"input": values.get(TEXT), "error": str(failure)})
            return [Outcome(rejected, failure.reason)]
        places = [(chunk, sample) for chunk in range(len(chunks)) for sample in range(self.options.samples)]
        return await together(self._answer(record, chunks[at[0]], *at, len(places) > 1, model) for at in places)

    async def _chunks(self, record: Record, values: dict[str, str], model: Model) -> list[dict[str, str]]:
        """Return the prompt's values for each chunk of the text."""
        options, text = self.options, values.get(TEXT, "")
        around = "".join(turn["content"] for turn in self._messages(self._with_text(values, "")))
        names = names_in(f"{options.system_prompt}\n{options.prompt}")
        uses = sum(name in (TEXT, self.columns.text_key) for name in names)

        def most(tokens_around: int) -> int:
            room = model.room and (model.room - tokens_around - _TEMPLATE_TOKENS) // max(uses, 1)
            return options.max_input_tokens if room is None else min(options.max_input_tokens, room)

        def cut() -> list[str]:
            if (tokens := most(model.ruler.count(around))) < min(_SMALLEST_CHUNK, options.max_input_tokens):
                return [text]  # no chunk would be of use, so the server decides
            whole = options.overlong == "drop" or _is_gym_row(record)
            chunks = (chunk for chunk in model.ruler.chunks(text, tokens) if chunk.strip())
            taken = list(islice(chunks, 2 if whole else 1 if options.overlong == "truncate" else None))
            if whole and len(taken) > 1:
                raise RequestFailed("too_long", f"its text has more than {tokens:,} tokens")
            return taken

        if not text or len(text.encode()) < most(len(around.encode())):  # no token is shorter than a byte
            return [values]
        return [self._with_text(values, chunk) for chunk in await asyncio.to_thread(cut)]

    def _with_text(self, values: dict[str, str], text: str) -> dict[str, str]:
        return values | {TEXT: text, self.columns.text_key: text} if TEXT in values else values

    def _messages(self, values: dict[str, str]) -> Messages:
        turns = {"system": self.options.system_prompt, "user": self.options.prompt}
        return [{"role": role, "content": fill(template, values)} for role, template in turns.items() if template]

    async def _answer(
        self, source: Record, values: dict[str, str], chunk: int, sample: int, several: bool, model: Model
    ) -> Outcome:
        messages, record = self._messages(values), self.columns.kept(source)
        record.id = f"{source.id}/{chunk}/{sample}" if several else source.id
        record.annotate({"source_id": source.id, "chunk": chunk, "sample": sample, "input": values.get(TEXT)})
        try:
            reply = await model.ask(messages, f"{chunk}/{sample}", schema=self.schema.content if self.schema else None)
            record.text = reply.text
            record.annotate(model.provenance(reply) | {"reasoning": reply.reasoning})
            if reply.flaw:
                return Outcome(record, reply.flaw)
            parsed = self.schema.parse(reply.text) if self.schema else None
        except (RequestFailed, WrongReply) as failure:
            record.annotate({"error": str(failure)} | ({} if record.text else model.provenance()))
            return Outcome(record, failure.reason)
        if self.schema:
            record.text = json.dumps(parsed, ensure_ascii=False)
        return Outcome(self._shaped(record, source, messages, reply, parsed))

    def _shaped(self, record: Record, source: Record, messages: Messages, reply: Reply, parsed: Any) -> Record:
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
