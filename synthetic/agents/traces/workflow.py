"""record.py's workflow: one task, from its prompt to a graded trace.

The conversation is kept here, and each request sends all of it. So a training trace is exactly what the model saw, with
its last reply at the end. smolagents' own memory would repeat each block of code and add labels in English.

A record has id, trace_id (the task's id, or else the prompt's SHA-256), messages and metadata. The metadata has the
task's other columns, format_version (1), language, model, sampling, finish_reason, prompt_tokens, completion_tokens,
steps, `correct` (null without a ground truth), and `unconfined` if --allow-unconfined took effect. A record in raw/ has
status, answer, ground_truth, seconds, error, and each step's thought, code, output, error and time.

Code that prints nothing gets a sentence as its observation, so that the roles alternate. The code of an incomplete or
unbalanced reply is not run, and the model is not asked to guess at the step limit.

An interrupted task runs its code again, and reuses the saved replies for as long as that prints the same. `random` and
string hashes are seeded for that reason. Output with the time or a web page in it may cost new replies.
"""

import asyncio
import hashlib
import time
from contextlib import AsyncExitStack
from dataclasses import dataclass
from typing import Any

from llm_foundry.shared.chats.reasoning import RESPONSE_OPEN, join_reasoning
from llm_foundry.shared.generation.templates import TEXT, PromptColumns
from llm_foundry.shared.generation.workflow import ModelHandle, RequestKey, Workflow, WorkflowResult
from llm_foundry.shared.inputs.records import Record, get_field
from llm_foundry.shared.serving.client import RequestFailed
from llm_foundry.shared.serving.protocol import ChatReply, Messages
from llm_foundry.shared.utils.logs import log
from llm_foundry.synthetic.agents.isolation.limits import SandboxLimits
from llm_foundry.synthetic.agents.isolation.processes import TaskFailed, TaskLauncher, TaskProcess
from llm_foundry.synthetic.agents.languages import AgentLanguage, AgentPrompts
from llm_foundry.synthetic.agents.traces import turns
from llm_foundry.synthetic.agents.traces.grading import is_correct

FORMAT_VERSION = 1
_TRUTH_KEYS = ["ground_truth", "ground truth", "ground-truth", "groundtruth"]
_MAX_AGENTS, _MAX_UNFORKED, _MAX_CONTAINERS = 1024, 256, 8  # a Python that is not forked shares no memory
_TEMPLATE_TOKENS_PER_TURN = 8


@dataclass(frozen=True)
class AgentOptions:
    """The flags of record.py that shape a trace."""

    text_key: str
    id_key: str
    truth_key: str | None
    max_steps: int
    plan: bool
    code_tags: turns.CodeTags
    thinking: bool | None
    raw: bool


class AgentWorkflow(Workflow):
    """Lets the agent solve a task in a sandbox, and grades its answer."""

    runs_code = True

    def __init__(
        self,
        options: AgentOptions,
        limits: SandboxLimits,
        language: AgentLanguage,
        agents: int | None,
        private: list[str],
    ) -> None:
        self.options, self.limits, self.language, self._agents = options, limits, language, agents
        tags = {"open_tag": options.code_tags.open, "close_tag": options.code_tags.close}
        budget = {"max_steps": options.max_steps, "step_timeout": limits.step_timeout}
        self.prompts = AgentPrompts(language, limits.tools, **tags, **budget)
        self.launcher = TaskLauncher(limits, private)
        self._columns = PromptColumns([TEXT], {}, options.text_key, options.id_key, keep=None)
        self._has_warned = False

    def prepare(self) -> None:
        asyncio.run(self.launcher.start())

    def get_max_in_flight(self, concurrency: int) -> int:
        sandbox = self.launcher.sandbox
        limit = _MAX_UNFORKED if sandbox and sandbox.program else _MAX_AGENTS
        limit = _MAX_CONTAINERS if self.limits.container else limit
        return self._agents or min(super().get_max_in_flight(concurrency), limit)

    def validate(self, record: Record) -> str | None:
        row, options = record.fields or {}, self.options
        if not isinstance(prompt := get_field(row, options.text_key), str) or not prompt.strip():
            return f"it has no text in '{options.text_key}' (set --text-key to one of: {', '.join(list(row)[:20])})"
        if self._get_ground_truth(row) is None:
            if options.truth_key:
                return f"it has nothing in '{options.truth_key}' (--truth-key)"
            if not self._has_warned:
                self._has_warned = True
                log.warning(f"Tasks without 'ground_truth' (--truth-key), such as {record.id}, are not graded.")
        return None

    async def __call__(self, record: Record, model: ModelHandle) -> list[WorkflowResult]:
        row, started = record.fields or {}, time.monotonic()
        task, truth = get_field(row, self.options.text_key), self._get_ground_truth(row)
        has_id = get_field(row | {"metadata": None}, self.options.id_key) not in (None, "")
        trace_id = record.id if has_id else hashlib.sha256(task.encode()).hexdigest()
        episode = _Episode(self, model, task, trace_id)
        answer = correct = reason = error = None
        try:
            answer = await episode.solve()
        except TaskFailed as failure:
            reason, error = failure.args
        except RequestFailed as failure:
            reason, error = failure.reason, str(failure)
        else:
            if _is_blank(answer):
                reason = "empty_answer"
            elif truth is not None and not (correct := is_correct(answer, truth, self.language.texts["decimal_mark"])):
                reason = "wrong_answer"

        trace = self._columns.make_output_record(record)
        trace.fields = {"trace_id": trace_id, "messages": episode.messages}
        provenance = model.get_provenance(*episode.replies)
        made = {"format_version": FORMAT_VERSION, "language": self.language.code} | provenance
        trace.annotate(made | {"steps": len(episode.steps), "correct": correct} | ({"error": error} if error else {}))
        if self.limits.guard and not (self.limits.container or self.launcher.sandbox):
            trace.annotate({"unconfined": True})  # the settings do not say so
        if not self.options.raw:
            return [WorkflowResult(trace, reason)]
        raw = {"steps": episode.steps, "status": reason or "success", "answer": answer, "ground_truth": truth}
        raw |= {"seconds": round(time.monotonic() - started, 3), "error": error}
        whole = Record(record.id, "", dict(trace.metadata), trace.fields | raw)
        return [WorkflowResult(trace, reason, {"raw": whole})]

    def _get_ground_truth(self, row: dict[str, Any]) -> Any:
        keys = [self.options.truth_key] if self.options.truth_key else _TRUTH_KEYS
        return next((truth for key in keys if not _is_blank(truth := get_field(row, key))), None)


class _Episode:
    def __init__(self, workflow: AgentWorkflow, model: ModelHandle, task: str, trace_id: str) -> None:
        self._workflow, self._model, self._task, self._trace_id = workflow, model, task, trace_id
        self._options, self._prompts, self._launcher = workflow.options, workflow.prompts, workflow.launcher
        self._may_stop = not self._options.thinking  # reasoning that names a tag would end the reply
        self._tokens = 0
        self.messages: Messages = []
        self.replies: list[ChatReply] = []
        self.steps: list[dict[str, Any]] = []

    async def solve(self) -> Any:
        """Return the final answer. Raises `TaskFailed` or `RequestFailed`."""
        task, tags = self._prompts.fill("task", self._task), self._options.code_tags
        self._add_message("system", self._prompts.fill("system"))
        self._add_message("user", f"{task}\n\n{self._prompts.fill('plan')}" if self._options.plan else task)
        if self._options.plan:
            await self._plan()
        async with AsyncExitStack() as stack:
            process: TaskProcess | None = None
            for number in range(1, self._options.max_steps + 1):
                reply = await self._ask(RequestKey(f"step/{number}", number), tags.get_stop_strings())
                thought, code = turns.parse_action(reply.text, tags)
                action = turns.format_code_block(code, tags) if code else ""
                self._add_reply(reply, f"{thought}\n{action}".strip())
                self.steps.append({"thought": thought, "code": code, "completion_tokens": reply.completion_tokens})
                if not code:
                    self._add_message("user", turns.format_tool_response(self._prompts.fill("no_code")))
                    continue
                # Only now, so that a task which waits in the server's queue for its first reply takes no memory.
                process = process or await stack.enter_async_context(self._launcher.start_task(self._build_setup()))
                if "answer" in (report := await self._run(process, action)):
                    return report["answer"]
                self._add_message("user", turns.format_tool_response(self._format_observation(report)))
        raise TaskFailed("step_limit", f"it gave no answer in {self._options.max_steps} steps")

    async def _plan(self) -> None:
        reply = await self._ask(RequestKey("plan", 0), [RESPONSE_OPEN])
        # Code in the plan would never run, and a trace must hold none that did not.
        self._add_reply(reply, turns.parse_action(reply.text, self._options.code_tags)[0])
        self._add_message("user", self._prompts.fill("proceed"))

    async def _ask(self, key: RequestKey, stop: list[str]) -> ChatReply:
        if self._model.max_prompt_tokens and self._tokens > self._model.max_prompt_tokens:
            raise TaskFailed("too_long", "the conversation leaves no room for --max-new-tokens")
        reply = await self._model.ask(list(self.messages), key, stop=stop if self._may_stop else None)
        self.replies.append(reply)
        if reply.reasoning and self._may_stop:  # the model thinks without being told to
            self._may_stop = False
            if reply.rejection_reason == "empty":
                return await self._ask(key, stop)
        return reply

    def _add_reply(self, reply: ChatReply, text: str) -> None:
        self._add_message("assistant", join_reasoning(reply.reasoning, reply.text if reply.rejection_reason else text))
        if flaw := reply.rejection_reason or (None if text else "empty"):
            raise TaskFailed(flaw, f"reply {len(self.replies)} is not a whole one")
        if turns.has_stray_think_tag(reply.reasoning, text):
            raise TaskFailed("unbalanced_thinking", f"reply {len(self.replies)} has a think tag out of place")

    async def _run(self, process: TaskProcess, action: str) -> dict[str, Any]:
        started = time.monotonic()
        try:
            report = await process.step(action)
        finally:
            self.steps[-1]["seconds"] = round(time.monotonic() - started, 3)
        self.steps[-1] |= {"output": report["output"], "error": report["error"]}
        return report

    def _format_observation(self, report: dict[str, Any]) -> str:
        parts = [report["output"], report["error"] and self._prompts.fill("error", report["error"])]
        return "\n".join(filter(None, parts)) or self._prompts.fill("no_output")

    def _build_setup(self) -> dict[str, Any]:
        texts = self._workflow.language.texts
        interpreter = {"region": texts["search_region"], "edition": texts["wikipedia_edition"], "seed": self._trace_id}
        setup = {"task": self._task, "code_tags": self._options.code_tags, "max_steps": self._options.max_steps}
        return setup | {"interpreter": interpreter}

    def _add_message(self, role: str, content: str) -> None:
        self.messages.append({"role": role, "content": content})
        self._tokens += self._model.chunker.count(content) + _TEMPLATE_TOKENS_PER_TURN


def _is_blank(value: Any) -> bool:
    return value is None or (isinstance(value, str) and not value.strip())
