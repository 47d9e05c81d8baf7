"""Runner of the GPU check. Each part has a process of its own, since one bad kernel spoils CUDA for its process."""

import json
import os
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import asdict
from pathlib import Path

import torch

from llm_foundry.shared.scheduler.environment import find_free_port, get_rank_info
from llm_foundry.shared.training.world import World, init_world
from llm_foundry.shared.utils.errors import FoundryError, UserError
from llm_foundry.shared.utils.files import write_json
from llm_foundry.shared.utils.install import ROOT
from llm_foundry.shared.utils.logs import log
from llm_foundry.shared.utils.requirements import installed_version
from llm_foundry.tools.benchmarks.gpu import energy, generation, rollouts
from llm_foundry.tools.benchmarks.gpu.results import CheckResult, add_ratios, format_report, read_results
from llm_foundry.tools.benchmarks.measure import describe_machine

# The tasks of each part for one card, with the part's share of the time.
TASKS = {"kernels": (["kernels"], 3), "speed": (["bf16", "fp8", "Trainer"], 4), "models": (["models"], 3)}
FORMAT_VERSION = 1
RANK_TIMEOUT = 300
ROLLOUTS = "vLLM's log-probabilities against the trainer's, after an update"
_OPTIONAL = {
    "rollouts": (ROLLOUTS, rollouts.get_skip_reason),
    "generation": (generation.GREEDY, generation.get_skip_reason),
    "energy": (energy.CHECK_NAME, energy.get_skip_reason),
}
LIBRARIES = ("torch", "transformers", "triton", "flash-attn", "flash-attn-3", "flash-attn-4", "liger-kernel", "torchao")
MORE_LIBRARIES = ("flash-linear-attention", "causal-conv1d", "vllm")
_LAUNCHER_VARIABLES = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "SLURM_STEP_NUM_TASKS", "TORCHELASTIC_USE_AGENT_STORE")


def _iter_results(task: str, world: World, folder: Path) -> Iterator[CheckResult]:
    from llm_foundry.tools.benchmarks.gpu import correctness, speed

    if task.startswith("scaling-"):
        return speed.measure_scaling(world, int(task.split("-")[1]), folder / f"{task}-nccl")
    tasks: dict[str, Callable[[World], Iterator[CheckResult]]] = {
        "kernels": correctness.check_kernels,
        "models": correctness.check_models,
        "layouts": correctness.check_layouts,
        "bf16": speed.measure_bf16,
        "fp8": speed.measure_fp8,
        "Trainer": speed.measure_trainer,
        "energy": energy.check_energy,
        "rollouts": lambda _: _check_rollouts(folder / "rollouts"),
        "generation": lambda _: generation.check_generation(folder / "generation"),
    }
    return tasks[task](world)


def _check_rollouts(folder: Path) -> Iterator[CheckResult]:
    yield CheckResult.from_limits("rollouts", ROLLOUTS, gap=(rollouts.check_rollouts(folder), rollouts.TOLERANCE))


def do_task(task: str, folder: Path) -> None:
    with init_world(use_cpu=False, timeout_seconds=RANK_TIMEOUT) as world:
        for result in _iter_results(task, world, folder):
            if world.is_main:
                with (folder / f"{task}.jsonl").open("a") as file:
                    file.write(json.dumps(asdict(result)) + "\n")


def check(output: Path, parts: list[str], minutes: float) -> None:
    """Rank 0 checks its card. Then all ranks that the job has check layouts and scaling, and rank 0 reports."""
    if (output / "tasks").exists():
        raise UserError(f"{output} holds an earlier check. Choose another --output.")
    with init_world(use_cpu=True, timeout_seconds=RANK_TIMEOUT) as world:
        world.barrier()  # until each has seen that the folder is free
        (folder := output / "tasks").mkdir(parents=True, exist_ok=True)
        results, seconds = [], minutes * 60
        if world.is_main:
            results += _run_on_one_gpu(folder, [part for part in TASKS if part in parts], seconds)
            for part, (name, get_skip_reason) in _OPTIONAL.items():
                if part in parts and (reason := get_skip_reason()):
                    results.append(CheckResult(part, name, "skipped", note=reason))
                elif part in parts:
                    results += _run_in_child(part, part, folder, seconds, {})
        results += _run_on_ranks(folder, world, [part for part in ("scaling", "layouts") if part in parts], seconds)
    if not world.is_main:
        return
    card = torch.cuda.get_device_name() if torch.cuda.is_available() else None
    versions = {name: installed_version(name) or "not installed" for name in (*LIBRARIES, *MORE_LIBRARIES)}
    device = card or "none, so all sizes are tiny and the speeds say nothing"
    described = {"card": device, "CPU": describe_machine()} | versions
    add_ratios(results, on_h100="H100" in (card or ""))
    found = [asdict(each) for each in results]
    write_json(output / "report.json", {"format_version": FORMAT_VERSION, "machine": described, "findings": found})
    (output / "report.md").write_text(report := format_report(described, results))
    print(report)
    if failed := [each.name for each in results if each.status == "failed"]:
        raise FoundryError(f"These failed: {'; '.join(failed)}. The logs are in {folder}.")


def _run_on_one_gpu(folder: Path, parts: list[str], seconds: float) -> list[CheckResult]:
    """Run these parts in turn. What one leaves of its time goes to the next."""
    results, deadline, whole = [], time.monotonic(), sum(TASKS[part][1] for part in parts)
    for part in parts:
        deadline += seconds * TASKS[part][1] / whole
        for task in TASKS[part][0]:
            results += _run_in_child(part, task, folder, deadline - time.monotonic(), {})
    return results


def _run_on_ranks(folder: Path, world: World, parts: list[str], seconds: float) -> list[CheckResult]:
    if world.size == 1:
        return [CheckResult(part, "several ranks", "skipped", note="needs a job with several GPUs") for part in parts]
    names = world.all_gather(os.environ.get("SLURMD_NODENAME") or socket.gethostname(), long_timeout=True)
    nodes = list(dict.fromkeys(names))
    sizes = sorted({len(nodes), *(1 << shift for shift in range(len(nodes).bit_length()))})
    worlds = [(size, [rank for rank, name in enumerate(names) if name in nodes[:size]]) for size in sizes]
    worlds = [(1, [0])] * (len(worlds[0][1]) > 1) + worlds
    tasks = [("scaling", f"scaling-{size}-nodes-{len(members)}-ranks", members) for size, members in worlds]
    tasks.append(("layouts", "layouts", list(range(min(8, 2 ** (world.size.bit_length() - 1))))))
    results = []
    for part, task, members in (each for each in tasks if each[0] in parts):
        (logs := folder / f"{task}-nccl").mkdir(exist_ok=True)
        port = world.all_gather(find_free_port(""), long_timeout=True)[0]
        if world.rank in members:
            place = {"RANK": members.index(world.rank), "WORLD_SIZE": len(members), "MASTER_PORT": port}
            # A rank that Slurm bound to its GPU sees that one alone.
            place["LOCAL_RANK"] = get_rank_info()[2] if torch.cuda.device_count() > 1 else 0
            variables = {name: str(value) for name, value in place.items()} | {"NCCL_DEBUG": "INFO"}
            variables["NCCL_DEBUG_FILE"] = str(logs.absolute()).replace("%", "%%") + "/%h-%p.log"
            results += _run_in_child(part, task, folder, seconds, variables)
    world.barrier()
    return results


def _run_in_child(part: str, task: str, folder: Path, seconds: float, variables: dict[str, str]) -> list[CheckResult]:
    log.info(f"Checking {task}")
    command = [sys.executable, str(ROOT / "tools/benchmarks/gpu_check.py"), f"--output={folder}", f"--task={task}"]
    environment = {name: value for name, value in os.environ.items() if name not in _LAUNCHER_VARIABLES} | variables
    path, failure = folder / f"{task}-{variables.get('RANK', 0)}.log", ""
    with path.open("w") as output:
        try:
            subprocess.run(command, stdout=output, stderr=output, env=environment, timeout=seconds, check=True)
        except subprocess.TimeoutExpired:
            failure = "It was not finished in time. Raise --minutes."
        except subprocess.CalledProcessError as error:
            last_line = path.read_text(errors="replace").strip().rpartition("\n")[2][:300]
            failure = f"It ended with status {error.returncode}: {last_line}"
    results = read_results(folder / f"{task}.jsonl")
    return [*results, CheckResult(part, task, "failed", note=failure)] if failure else results
