"""constitutional.py's workflow: answer, then criticise and revise that answer against written principles."""

import asyncio
from dataclasses import dataclass, replace
from pathlib import Path

from llm_foundry.shared.flags import check_samples
from llm_foundry.shared.inputs.records import Record
from llm_foundry.shared.serving.client import RequestFailed
from llm_foundry.shared.serving.protocol import Messages, Reply
from llm_foundry.shared.stages.fingerprint import settings_of
from llm_foundry.shared.utils.config import read_text
from llm_foundry.shared.utils.errors import UserError
from llm_foundry.synthetic.runner.flags import Run
from llm_foundry.synthetic.runner.stage import run_workflow
from llm_foundry.synthetic.runner.workflow import Model, Outcome, Workflow, together
from llm_foundry.synthetic.workflows.prompting import MODEL_LABELLED
from llm_foundry.synthetic.workflows.templates import Columns, fill

PAIRS = "pairs"


@dataclass(frozen=True)
class RevisionOptions:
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


def revise(options: RevisionOptions, run: Run) -> None:
    check_samples(options.samples, run.sampling.temperature)
    if not (constitution := read_text(options.constitution).strip()):
        raise UserError(f"--constitution {options.constitution} is empty.")
    columns = Columns.of([options.prompt], options.fill or [], run.reading, options.keep_columns)
    run = replace(run, reading=columns.reading(run.reading))
    settings = settings_of(options) | {"constitution": constitution}
    run_workflow(Revising(options, columns, constitution), settings, run)


def _turn(role: str, content: str) -> dict[str, str]:
    return {"role": role, "content": content}


@dataclass(frozen=True)
class Revising(Workflow):
    options: RevisionOptions
    columns: Columns
    constitution: str

    def problem(self, record: Record) -> str | None:
        return self.columns.problem(record)

    async def __call__(self, record: Record, model: Model) -> list[Outcome]:
        instruction, most = fill(self.options.prompt, self.columns.values(record)), self.options.max_input_tokens
        if len(instruction.encode()) >= most and not await asyncio.to_thread(model.ruler.fits, instruction, most):
            skipped = self.columns.kept(record)
            skipped.annotate({"instruction": instruction, "error": f"it has more than {most:,} tokens"})
            return [Outcome(skipped, "too_long")]
        return await together(self._trajectory(record, instruction, n, model) for n in range(self.options.samples))

    async def _trajectory(self, source: Record, instruction: str, sample: int, model: Model) -> Outcome:
        record, question = self.columns.kept(source), [_turn("user", instruction)]
        record.id = f"{source.id}/0/{sample}" if self.options.samples > 1 else source.id
        replies: list[Reply] = []
        reason = None
        try:
            # Replies alternate after the first: a critique, a revision, a critique of that revision, and so on.
            while not reason and len(replies) <= 2 * self.options.rounds:
                replies.append(await model.ask(self._next_messages(question, replies), f"{sample}/{len(replies)}"))
                reason = replies[-1].flaw
        except RequestFailed as failure:
            reason = failure.reason
            record.annotate({"error": str(failure)})
        texts = [reply.text for reply in replies]
        record.annotate({"source_id": source.id, "sample": sample} | model.provenance(*replies))
        pair = Record(record.id, "", record.metadata | MODEL_LABELLED)
        record.annotate({"instruction": instruction, "first_answer": texts[0] if texts else None})
        record.annotate({"critiques": texts[1::2], "revisions": texts[2::2]})
        record.annotate({"reasoning": [reply.reasoning for reply in replies]})
        if reason:
            return Outcome(record, reason)
        first, final = [_turn("assistant", texts[0])], [_turn("assistant", texts[-1])]
        record.annotate({"final_answer": texts[-1]})
        record.fields = {"messages": question + final}
        pair.fields = {"prompt": question, "chosen": final, "rejected": first}
        return Outcome(record, beside={PAIRS: pair} if texts[0].split() != texts[-1].split() else {})

    def _next_messages(self, question: Messages, replies: list[Reply]) -> Messages:
        """Each round sees only the latest answer, so that more rounds need no longer context."""
        messages = [_turn("system", self.constitution), *question]
        latest = replies[-1:] if len(replies) % 2 else replies[-2:]
        for reply, request in zip(latest, (self.options.critique_prompt, self.options.revision_prompt), strict=False):
            messages += [_turn("assistant", reply.text), _turn("user", request)]
        return messages
