"""A task's own process: a fresh CodeAgent, whose model is the parent.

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

import smolagents.agents
from smolagents import ActionStep, ChatMessage, CodeAgent, LogLevel, MessageRole, Model
from smolagents.agents import EMPTY_PROMPT_TEMPLATES
from smolagents.local_python_executor import CodeOutput, PythonExecutor

from llm_foundry.synthetic.agents.isolation.containers import Container
from llm_foundry.synthetic.agents.isolation.interpreter import Interpreter
from llm_foundry.synthetic.agents.isolation.limits import OUT_OF_MEMORY, Limits


class _Parent(Model):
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
        return ChatMessage(role=MessageRole.ASSISTANT, content=self.receive())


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


def work(channel: socket.socket, limits: Limits) -> None:
    # It would rename a variable `final_answer` for one step only, and inside strings too.
    smolagents.agents.fix_final_answer_code = lambda code: code
    parent = _Parent(channel)
    setup = parent.receive()
    arguments = setup["interpreter"] | {"tools": limits.tools, "most_characters": limits.max_observation}
    with contextlib.ExitStack() as stack:
        try:
            executor = _Executor(_start(limits, arguments, stack))
            agent = CodeAgent(
                tools=[],
                model=parent,
                executor=executor,
                prompt_templates=EMPTY_PROMPT_TEMPLATES,
                code_block_tags=tuple(map(re.escape, setup["code_tags"])),  # it reads them as regular expressions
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


def _start(limits: Limits, arguments: dict[str, Any], stack: contextlib.ExitStack) -> Callable[[str], dict[str, Any]]:
    if limits.container:
        container = stack.enter_context(contextlib.closing(Container(limits)))
        container.start(arguments)
        return container.run
    return Interpreter(**arguments).run
