"""constitutional.py's workflow: answer, then criticise and revise that answer against written principles.

Each of --samples is one trajectory, which is rejected if any of its replies is, or as `too_long` if its instruction has
more than --max-input-tokens. Its metadata has instruction, first_answer, critiques, revisions, final_answer, and each
step's reasoning.
"""

import asyncio
from dataclasses import dataclass, replace
from pathlib import Path

from llm_foundry.shared.flags import check_samples
from llm_foundry.shared.generation.flags import WorkflowOptions
from llm_foundry.shared.generation.stage import run_workflow
from llm_foundry.shared.generation.templates import PromptColumns, fill
from llm_foundry.shared.generation.workflow import ModelHandle, RequestKey, Workflow, WorkflowResult, gather_or_cancel
from llm_foundry.shared.inputs.records import Record
from llm_foundry.shared.serving.client import RequestFailed
from llm_foundry.shared.serving.protocol import ChatReply, Messages
from llm_foundry.shared.stages.fingerprint import settings_of
from llm_foundry.shared.utils.config import read_text
from llm_foundry.shared.utils.errors import UserError
from llm_foundry.synthetic.workflows.prompting import MODEL_LABELLED

PAIRS = "pairs"


@dataclass(frozen=True)
class RevisionOptions:
    """The flags of constitutional.py that shape prompts and revisions."""

    ALWAYS_RECORDED = ("prompt", "fill", "keep_columns", "samples", "rounds", "max_input_tokens")

    constitution: Path
    critique_prompt: str
    revision_prompt: str
    prompt: str = "{text}"
    fill: list[str] | None = None
    keep_columns: list[str] | None = None
    samples: int = 1
    rounds: int = 1
    max_input_tokens: int = 8192


def revise(options: RevisionOptions, run: WorkflowOptions) -> None:
    check_samples(options.samples, run.sampling.temperature)
    if not (constitution := read_text(options.constitution).strip()):
        raise UserError(f"--constitution {options.constitution} is empty.")
    columns = PromptColumns.of([options.prompt], options.fill or [], run.reading, options.keep_columns)
    run = replace(run, reading=columns.adapt_input_options(run.reading))
    settings = settings_of(options) | {"constitution": constitution}
    run_workflow(RevisionWorkflow(options, columns, constitution), settings, run)


def _make_message(role: str, content: str) -> dict[str, str]:
    return {"role": role, "content": content}


@dataclass(frozen=True)
class RevisionWorkflow(Workflow):
    """Writes the final answer as a conversation, and the first and final answers as a preference pair."""

    options: RevisionOptions
    columns: PromptColumns
    constitution: str

    def validate(self, record: Record) -> str | None:
        return self.columns.validate(record)

    async def __call__(self, record: Record, model: ModelHandle) -> list[WorkflowResult]:
        instruction, limit = fill(self.options.prompt, self.columns.get_values(record)), self.options.max_input_tokens
        if len(instruction.encode()) >= limit and not await asyncio.to_thread(model.chunker.fits, instruction, limit):
            skipped = self.columns.make_output_record(record)
            skipped.annotate({"instruction": instruction, "error": f"it has more than {limit:,} tokens"})
            return [WorkflowResult(skipped, "too_long")]
        samples = range(self.options.samples)
        return await gather_or_cancel(self._revise_sample(record, instruction, n, model) for n in samples)

    async def _revise_sample(self, source: Record, instruction: str, sample: int, model: ModelHandle) -> WorkflowResult:
        record, question = self.columns.make_output_record(source), [_make_message("user", instruction)]
        record.id = f"{source.id}/0/{sample}" if self.options.samples > 1 else source.id
        replies: list[ChatReply] = []
        reason = None
        try:
            # Replies alternate after the first: a critique, a revision, a critique of that revision, and so on.
            while not reason and len(replies) <= 2 * self.options.rounds:
                messages = self._build_next_messages(question, replies)
                key = RequestKey(f"{sample}/{len(replies)}", len(replies), sample, self.options.samples)
                replies.append(await model.ask(messages, key))
                reason = replies[-1].rejection_reason
        except RequestFailed as failure:
            reason = failure.reason
            record.annotate({"error": str(failure)})
        texts = [reply.text for reply in replies]
        record.annotate({"source_id": source.id, "sample": sample} | model.get_provenance(*replies))
        pair = Record(record.id, "", record.metadata | MODEL_LABELLED)
        record.annotate({"instruction": instruction, "first_answer": texts[0] if texts else None})
        record.annotate({"critiques": texts[1::2], "revisions": texts[2::2]})
        record.annotate({"reasoning": [reply.reasoning for reply in replies]})
        if reason:
            return WorkflowResult(record, reason)
        first, final = [_make_message("assistant", texts[0])], [_make_message("assistant", texts[-1])]
        record.annotate({"final_answer": texts[-1]})
        record.fields = {"messages": question + final}
        pair.fields = {"prompt": question, "chosen": final, "rejected": first}
        return WorkflowResult(record, beside={PAIRS: pair} if texts[0].split() != texts[-1].split() else {})

    def _build_next_messages(self, question: Messages, replies: list[ChatReply]) -> Messages:
        """Each round sees only the latest answer, so that more rounds need no longer context."""
        messages = [_make_message("system", self.constitution), *question]
        latest = replies[-1:] if len(replies) % 2 else replies[-2:]
        for reply, request in zip(latest, (self.options.critique_prompt, self.options.revision_prompt), strict=False):
            messages += [_make_message("assistant", reply.text), _make_message("user", request)]
        return messages
