"""Ways to run an agent's code without a model."""

import asyncio

from llm_foundry.synthetic.agents.isolation.processes import TaskFailed, TaskLauncher

SETUP = {"task": "A task.", "code_tags": ["[code]", "[/code]"], "max_steps": 50}
SETUP["interpreter"] = {"region": "us-en", "edition": "en", "seed": "a"}


def started(limits, *sandboxes):
    asyncio.run((processes := TaskLauncher(limits)).start(*sandboxes))
    return processes


async def task(processes, *codes):
    """Return each step's report, or the reason for which it ended the task. A function is called between steps."""
    reports = []
    async with processes.start_task(SETUP) as process:
        for code in codes:
            if callable(code):
                if other_task := code(reports):
                    reports.append(await other_task)
                continue
            try:
                reports.append(await process.step(f"[code]\n{code}\n[/code]"))
            except TaskFailed as failure:
                reports.append(failure.args[0])
    return reports


def steps(processes, *codes):
    return asyncio.run(task(processes, *codes))
