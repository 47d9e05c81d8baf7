"""Measure what a task's own process costs, against a new Python process with smolagents for each task.

    python tools/benchmarks/agents.py

Both run one step from a scripted reply, one task after the other, with SymPy imported.
"""

import asyncio
import json
import runpy
import time
from contextlib import AsyncExitStack, closing
from pathlib import Path
from typing import Any

if not __package__:
    runpy.run_path(str(Path(__file__).resolve().parents[2] / "shared/checkout.py"))

from llm_foundry.shared import flags
from llm_foundry.shared.cli import Args, Parser, script
from llm_foundry.synthetic.agents.isolation.sandbox import SANDBOXES
from llm_foundry.tools.benchmarks.measure import measure_peak_memory

REPLY = "<code>print(1)</code>"
PEER = f"""
import smolagents, sympy
class Scripted(smolagents.Model):
    def generate(self, messages, **settings):
        return smolagents.ChatMessage("assistant", {REPLY!r})
smolagents.CodeAgent([], Scripted(), max_steps=1, verbosity_level=-1).run("Count.")
"""


def build_parser() -> Parser:
    parser = Parser(__file__, __doc__)
    parser.add_argument("--count", type=flags.at_least(1), default=500, help="of our tasks; the peer has a fiftieth")
    parser.add_argument("--sandbox", choices=list(SANDBOXES), help="the first that works if not given")
    return parser


async def measure_ours(count: int, sandbox: str | None) -> dict[str, float]:
    """Measure with all tasks alive, as while they wait for the model. Shared pages are divided among them."""
    import psutil

    from llm_foundry.synthetic.agents.isolation.limits import SandboxLimits
    from llm_foundry.synthetic.agents.isolation.processes import BLANK_SETUP, TaskLauncher

    started = time.perf_counter()
    with closing(TaskLauncher(SandboxLimits())) as processes:
        await processes.start([sandbox] if sandbox else SANDBOXES)
        async with AsyncExitStack() as stack:
            for _ in range(count):
                process = await stack.enter_async_context(processes.start_task(BLANK_SETUP | {"max_steps": 2}))
                await process.step(REPLY)
            before = time.perf_counter()
            memory = sum(child.memory_full_info().pss for child in psutil.Process().children(recursive=True))
            started += time.perf_counter() - before
    return {"seconds": (time.perf_counter() - started) / count, "mebibytes": memory / count / 2**20}


def measure_peer(count: int) -> dict[str, float]:

    started = time.perf_counter()
    memory = max(measure_peak_memory(["-c", PEER]) for _ in range(count))
    return {"seconds": (time.perf_counter() - started) / count, "mebibytes": memory}


@script(build_parser, extra="tests")
def main(args: Args) -> None:
    found: dict[str, Any] = {"ours": asyncio.run(measure_ours(args.count, args.sandbox))}
    found["peer"] = measure_peer(max(args.count // 50, 1))
    found["ratios"] = {name: value / found["ours"][name] for name, value in found["peer"].items()}
    print(json.dumps(found, indent=2))


if __name__ == "__main__":
    main()
