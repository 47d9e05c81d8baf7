"""--container: smolagents' remote executors.

Each task has a container, which installs SymPy or markdownify with pip if the tools need them. --task-memory is passed
to all but E2B, whose template sets the memory.
"""

import inspect
import json
import re
import signal
import sys
from typing import Any

import smolagents

from llm_foundry.shared.scheduler.environment import find_free_port
from llm_foundry.synthetic.agents import toolbox
from llm_foundry.synthetic.agents.isolation import interpreter
from llm_foundry.synthetic.agents.isolation.limits import SandboxLimits

EXECUTORS = {"docker": "DockerExecutor", "e2b": "E2BExecutor", "modal": "ModalExecutor", "blaxel": "BlaxelExecutor"}
_MODULES = [*(f"{toolbox.__name__}.{name}" for name in ("algebra", "files", "web")), toolbox.__name__]
_MODULES += [interpreter.__name__]
_LIFETIME_SECONDS = 3600  # of a rented sandbox. The usual five minutes can pass while a busy model writes one reply
_START = """
import json, os, sys, tempfile, types
for name, source in {sources!r}:
    sys.modules[name] = types.ModuleType(name)
    exec(source, vars(sys.modules[name]))
os.chdir(tempfile.mkdtemp())
interpreter = sys.modules[name].Interpreter(**{arguments!r})
"""
_STEP = "print('<result>' + json.dumps(interpreter.run({code!r})) + '</result>')"


class ContainerInterpreter:
    """Our `Interpreter` inside a container, so that traces are the same there."""

    def __init__(self, limits: SandboxLimits) -> None:
        packages = [package for group in limits.tools for package in toolbox.PACKAGES[group]]
        kind = getattr(smolagents, EXECUTORS[str(limits.container)])
        quiet = smolagents.AgentLogger(smolagents.LogLevel.OFF)
        self._executor = kind(packages, quiet, **get_executor_kwargs(limits))

    def start(self, arguments: dict[str, Any]) -> None:
        sources = [(name, inspect.getsource(sys.modules[name])) for name in _MODULES]
        self._executor(_START.format(sources=sources, arguments=arguments))

    def run(self, code: str) -> dict[str, Any]:
        # The monitor's SIGINT may end a step. At any other time it would keep the container from being removed.
        before = signal.signal(signal.SIGINT, signal.default_int_handler)
        try:
            printed = self._executor(_STEP.format(code=code)).logs.replace("\n", "")  # E2B joins chunks with newlines
        finally:
            signal.signal(signal.SIGINT, before)
        if not (found := re.search("<result>(.*)</result>", printed)):
            raise RuntimeError(f"the container gave no result, but: {printed[:200]}")
        return dict(json.loads(found[1]))

    def close(self) -> None:
        self._executor.cleanup()


def get_executor_kwargs(limits: SandboxLimits) -> dict[str, Any]:
    memory, port = limits.task_memory, find_free_port()  # smolagents would give every Docker container port 8888
    defaults: dict[str, dict[str, Any]] = {
        "docker": {"port": port, "build_new_image": False, "container_run_kwargs": {"mem_limit": f"{memory}m"}},
        "e2b": {"timeout": _LIFETIME_SECONDS},
        "modal": {"create_kwargs": {"memory": (memory, memory), "timeout": _LIFETIME_SECONDS}},
        "blaxel": {"memory": memory},
    }
    arguments = defaults[str(limits.container)]
    for key, value in limits.container_args.items():
        arguments[key] = arguments.get(key, {}) | value if isinstance(value, dict) else value
    return arguments
