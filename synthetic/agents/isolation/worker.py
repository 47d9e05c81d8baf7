"""The worker: a task's own process, with a fresh CodeAgent whose model is the parent.

The parent holds the keys, asks the real model and keeps the conversation, so nothing that the code does to this process
can change what was recorded. They exchange lines of JSON: the task's setup, `{}` for ready, and then a reply for each
step and that step's report. A report of `{"failed": why}` ends the task.
"""

import contextlib
import json
import os
import re
import socket
from collections.abc import Callable
from typing import Any

from smolagents import ActionStep, ChatMessage, CodeAgent, LogLevel, MessageRole, Model
from smolagents.agents import EMPTY_PROMPT_TEMPLATES
from smolagents.local_python_executor import CodeOutput, PythonExecutor
from smolagents.utils import parse_code_blobs

from llm_foundry.synthetic.agents.isolation.containers import ContainerInterpreter
from llm_foundry.synthetic.agents.isolation.interpreter import Interpreter
from llm_foundry.synthetic.agents.isolation.limits import OUT_OF_MEMORY, SandboxLimits


class _ParentModel(Model):
    def __init__(self, channel: socket.socket) -> None:
        super().__init__(model_id="parent")
        self._channel, self._lines = channel, channel.makefile("rb")

    def send(self, message: dict[str, Any]) -> None:
        self._channel.sendall(json.dumps(message).encode() + b"\n")

    def receive(self) -> Any:
        if not (line := self._lines.readline()):
            raise SystemExit
        return json.loads(line)

    def generate(self, messages: list[Any], **settings: Any) -> Any:
        self.reply = self.receive()
        return ChatMessage(role=MessageRole.ASSISTANT, content=self.reply)


class _Executor(PythonExecutor):
    def __init__(self, run: Callable[[str], dict[str, Any]]) -> None:
        self._run = run
        self.report: dict[str, Any] | None = None

    def send_tools(self, tools: dict[str, Any]) -> None:
        """The interpreter has its own."""

    def send_variables(self, variables: dict[str, Any]) -> None:
        """A task has none."""

    def __call__(self, code: str) -> Any:
        try:
            self.report = report = self._run(code)
        except MemoryError:
            os._exit(OUT_OF_MEMORY)  # there may be no room left for a report
        if report["error"]:
            raise RuntimeError(report["error"])
        # smolagents imports torch to look at any answer that is not text.
        return CodeOutput(output=str(report.get("answer")), logs=report["output"], is_final_answer="answer" in report)


def run_agent(channel: socket.socket, limits: SandboxLimits) -> None:
    parent = _ParentModel(channel)
    setup = parent.receive()
    arguments = setup["interpreter"] | {"tools": limits.tools, "max_chars": limits.max_observation}
    tags = tuple(map(re.escape, setup["code_tags"]))  # smolagents reads them as regular expressions
    with contextlib.ExitStack() as stack:
        try:
            run = _start_interpreter(limits, arguments, stack)
            # Not the code that smolagents hands over, in which it renames a variable `final_answer`, even in strings.
            executor = _Executor(lambda _: run(parse_code_blobs(parent.reply, tags)))
            agent = CodeAgent(
                tools=[],
                model=parent,
                executor=executor,
                prompt_templates=EMPTY_PROMPT_TEMPLATES,
                code_block_tags=tags,
                max_steps=setup["max_steps"],
                verbosity_level=LogLevel.OFF,
            )
        except Exception as error:
            return parent.send({"failed": str(error) or type(error).__name__})
        parent.send({})
        for step in agent.run(setup["task"], stream=True):
            if isinstance(step, ActionStep) and step.model_output is not None:
                parent.send(executor.report or {"failed": str(step.error)[:1000]})
                executor.report = None


def _start_interpreter(
    limits: SandboxLimits, arguments: dict[str, Any], stack: contextlib.ExitStack
) -> Callable[[str], dict[str, Any]]:
    if limits.container:
        container = stack.enter_context(contextlib.closing(ContainerInterpreter(limits)))
        container.start(arguments)
        return container.run
    return Interpreter(**arguments).run
