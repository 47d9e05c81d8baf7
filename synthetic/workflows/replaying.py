"""replay.py's workflows: the model continues the start of a document, or the start of a user's turn.

The second is Magpie (arXiv 2406.08464).

A document starts after BOS if the tokenizer adds one, or else after the first of <|endoftext|>, EOS and BOS that the
chat template does not use. It ends before any special token. One that reaches --max-new-tokens is cut back to its last
sentence, unless that loses half of it.

An attempt is rejected as `cut_off` or `empty`, as `too_short` below 16 tokens of a document, or as `markup` if an
answer holds a control token. A `duplicate` of an earlier text or user's turn, but for case and spacing, gets no further
attempt.
"""

import re
from abc import abstractmethod
from dataclasses import dataclass, replace
from typing import Any

from llm_foundry.shared.chats.control_tokens import compile_alternatives
from llm_foundry.shared.chats.encoder import ChatEncoder
from llm_foundry.shared.generation.flags import WorkflowOptions
from llm_foundry.shared.generation.stage import download_for_workflow, run_workflow
from llm_foundry.shared.generation.workflow import ModelHandle, RequestKey, Workflow, WorkflowResult
from llm_foundry.shared.inputs.records import Record
from llm_foundry.shared.models.files import resolve_model_folder
from llm_foundry.shared.models.tokenizer import adds_bos, load_tokenizer, serialize_backend
from llm_foundry.shared.serving.client import FAILED, RequestFailed
from llm_foundry.shared.serving.protocol import ChatReply, TokenPrompt
from llm_foundry.shared.serving.served_model import is_local
from llm_foundry.shared.stages.fingerprint import settings_of
from llm_foundry.shared.utils.errors import BadChat, UserError

MIN_DOCUMENT_TOKENS = 16
_SAMPLE = "SampleQuestion"
_THROUGH_LAST_SENTENCE = re.compile(r".*(?:[.!?…।॥؟።](?=\s)|[。！？\n])", re.DOTALL)


@dataclass(frozen=True)
class ReplayOptions:
    """The flags of replay.py that say what it writes."""

    kind: str
    count: int
    attempts: int


def write_replay(options: ReplayOptions, run: WorkflowOptions) -> None:
    if not run.sampling.temperature or run.sampling.top_k == 1:
        raise UserError("All records would be the same. Give a --temperature above 0, and no --top-k of 1.")
    if options.kind == "text" and run.sampling.max_new_tokens < MIN_DOCUMENT_TOKENS:
        raise UserError(f"A document has at least {MIN_DOCUMENT_TOKENS} tokens. Raise --max-new-tokens.")
    if not (run.server.tokenizer or is_local(run.server)):
        raise UserError("With --endpoint, give the model's --tokenizer: the prompts are its token ids.")
    if run.reading.download_only:
        download_for_workflow(run)
        return
    name = run.server.tokenizer or str(resolve_model_folder(run.server.model, with_code=run.server.trust_remote_code))
    tokenizer = load_tokenizer(name, "--tokenizer" if run.server.tokenizer else "--model")
    workflow = _make_workflow(options, tokenizer, run.sampling.thinking)
    settings = settings_of(options) | {"prompt": workflow.prompt.ids}
    run_workflow(workflow, settings, run, count=options.count, data="model-written")


def _make_workflow(options: ReplayOptions, tokenizer: Any, thinking: bool | None) -> "ReplayWorkflow":
    template = ChatEncoder.of(tokenizer, serialize_backend(tokenizer), None).template
    context = {} if thinking is None else {"enable_thinking": thinking}
    try:
        chat = template.render([{"role": "user", "content": _SAMPLE}], context, prompt=True) if template.source else ""
    except BadChat as problem:
        raise UserError(f"The chat template refuses a user's turn: {problem.args[1]}") from None
    markers, stop_ids = template.control_tokens, tokenizer.convert_tokens_to_ids(template.special_tokens)
    before, found, after = chat.partition(_SAMPLE)
    if after.strip() and not after.lstrip().startswith(tuple(markers)):  # plain text, such as [/INST]
        markers = [*markers, after.strip().splitlines()[0]]
    if options.kind == "text":
        prompt = TokenPrompt(_find_document_start(tokenizer, chat), sorted(stop_ids))
        return DocumentWorkflow(options.attempts, prompt, compile_alternatives(markers))
    if not (found and before.strip() and after.strip()):
        raise UserError("--kind chats needs a chat template that marks the start and the end of a user's turn.")
    # A space belongs to the token of the word after it.
    prompt = TokenPrompt(tokenizer.encode(before.rstrip(" "), add_special_tokens=False), sorted(stop_ids))
    end = compile_alternatives(markers).search(after)
    return ChatWorkflow(options.attempts, prompt, compile_alternatives(markers), [end[0]] if end else None)


def _find_document_start(tokenizer: Any, chat: str) -> list[int]:
    """Return what stood before a document in pretraining.

    An instructed model's BOS and EOS may have become the markers of a turn, after which it writes a chat.
    """
    if adds_bos(tokenizer):
        return [tokenizer.bos_token_id]
    known = [each for each in ("<|endoftext|>", tokenizer.eos_token, tokenizer.bos_token) if each in tokenizer.vocab]
    if not known:
        raise UserError("The tokenizer has no BOS or EOS token, after which a document could begin.")
    return [tokenizer.convert_tokens_to_ids(min(known, key=lambda token: token in chat))]


@dataclass(frozen=True)
class ReplayWorkflow(Workflow):
    """Samples until a record is usable, and rejects the attempts before it."""

    attempts: int
    prompt: TokenPrompt
    markers: re.Pattern[str]
    """Of turns and documents. No record may hold one."""
    stop: list[str] | None = None

    def validate(self, record: Record) -> str | None:
        return None

    async def __call__(self, record: Record, model: ModelHandle) -> list[WorkflowResult]:
        results = []
        for attempt in range(self.attempts):
            written, reason = Record(f"{record.id}/{attempt}", "", {}), None
            try:
                reason = await self._write(written, attempt, model)
            except RequestFailed as failure:
                written.annotate({"error": str(failure)})
                reason = failure.reason
            results.append(WorkflowResult(written, reason))
            if reason in (None, FAILED):
                break
        return results

    async def _continue_prompt(self, step: int, model: ModelHandle) -> ChatReply:
        reply = await model.ask(self.prompt, RequestKey(str(step), step), stop=self.stop)
        if marker := self.markers.search(reply.text):  # which the server has not stopped at
            return replace(reply, text=reply.text[: marker.start()].strip(), finish_reason="stop")
        return reply

    @abstractmethod
    async def _write(self, record: Record, attempt: int, model: ModelHandle) -> str | None:
        """Fill the record, and return the reason to reject it."""


class DocumentWorkflow(ReplayWorkflow):
    """Writes plain text."""

    def get_duplicate_key(self, row: dict[str, Any]) -> str:
        return " ".join(row["text"].casefold().split())

    async def _write(self, record: Record, attempt: int, model: ModelHandle) -> str | None:
        reply = await self._continue_prompt(attempt, model)
        record.text = reply.text
        record.annotate(model.get_provenance(reply))
        if reply.finish_reason == "length":  # training puts an EOS after it, which must not teach to stop mid-sentence
            whole = _THROUGH_LAST_SENTENCE.match(reply.text)
            record.text = (whole[0] if whole and 2 * whole.end() > len(reply.text) else reply.text).strip()
        elif reply.rejection_reason:
            return reply.rejection_reason
        return None if record.text and reply.completion_tokens >= MIN_DOCUMENT_TOKENS else "too_short"


class ChatWorkflow(ReplayWorkflow):
    """Writes a user's turn, and then its answer."""

    def get_duplicate_key(self, row: dict[str, Any]) -> str:
        return " ".join(row["messages"][0]["content"].casefold().split())

    async def _write(self, record: Record, attempt: int, model: ModelHandle) -> str | None:
        question = await self._continue_prompt(2 * attempt, model)
        messages = [{"role": "user", "content": question.text}]
        record.fields = {"messages": messages}
        if question.rejection_reason:
            record.annotate(model.get_provenance(question))
            return question.rejection_reason
        answer = await model.ask(messages, RequestKey(str(2 * attempt + 1), 2 * attempt + 1))
        thought = {"reasoning_content": answer.reasoning} if answer.reasoning else {}
        messages.append({"role": "assistant", "content": answer.text} | thought)
        record.annotate(model.get_provenance(question, answer))
        return answer.rejection_reason or ("markup" if self.markers.search(answer.text) else None)
