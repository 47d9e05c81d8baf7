"""Runner of the GPU check. Each task has a process of its own, since one bad kernel spoils CUDA for its process."""

import json
import os
import re
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass, field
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
from llm_foundry.tools.benchmarks.gpu.results import (
    PEER_CONFIG,
    PEERS,
    CheckResult,
    CheckStatus,
    add_ratios,
    format_report,
    read_results,
)
from llm_foundry.tools.benchmarks.measure import describe_machine
from llm_foundry.tools.benchmarks.peers.launching import FLAGS

# In the order in which they get the time.
MODEL_TASKS = ["eager", "dense, compiled", "experts, compiled", "Muon", "context parallelism", "hybrids", "FP8"]
MODEL_TASKS += ["Gated DeltaNet, compiled"]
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


@dataclass(frozen=True)
class CheckTask:
    """What one process does, or one on each of several ranks."""

    part: str
    name: str

    @property
    def file_name(self) -> str:
        return re.sub(r"[^\w.]+", "-", f"{self.part} {self.name}").strip("-")


def _iter_results(task: CheckTask, world: World, folder: Path, pythons: dict[str, str]) -> Iterator[CheckResult]:
    from llm_foundry.tools.benchmarks.gpu import correctness, operations, speed

    if task.name in PEERS:
        return speed.measure_peer(world, task.name, pythons.get(task.name, sys.executable))
    parts: dict[str, Callable[[], Iterator[CheckResult]]] = {
        "kernels": lambda: operations.check_kernels(world),
        "speed": lambda: speed.measure_speed(world, task.name),
        "models": lambda: correctness.check_models(world, task.name),
        "scaling": lambda: speed.measure_scaling(world, task.name, folder / f"{task.file_name}-nccl"),
        "layouts": lambda: correctness.check_layouts(world),
        "energy": lambda: energy.check_energy(world),
        "rollouts": lambda: _check_rollouts(folder / "rollouts"),
        "generation": lambda: generation.check_generation(folder / "generation"),
    }
    return parts[task.part]()


def _check_rollouts(folder: Path) -> Iterator[CheckResult]:
    yield CheckResult.from_limits("rollouts", ROLLOUTS, gap=(rollouts.check_rollouts(folder), rollouts.TOLERANCE))


def do_task(part_and_name: str, folder: Path, pythons: dict[str, str]) -> None:
    task = CheckTask(*part_and_name.split(":"))
    with init_world(use_cpu=False, timeout_seconds=RANK_TIMEOUT) as world:
        for result in _iter_results(task, world, folder, pythons):
            if world.is_main:
                with (folder / f"{task.file_name}.jsonl").open("a") as file:
                    file.write(json.dumps(asdict(result)) + "\n")


@dataclass
class GpuCheck:
    """Rank 0 checks its card. Then all ranks that the job has check scaling and layouts. Rank 0 reports."""

    output: Path
    parts: list[str]
    seconds: float
    speed_configs: list[str]
    scaling_configs: list[str]
    pythons: dict[str, str]
    results: list[CheckResult] = field(default_factory=list)

    @property
    def folder(self) -> Path:
        return self.output / "tasks"

    def run(self) -> None:
        if self.folder.exists():
            raise UserError(f"{self.output} holds an earlier check. Choose another --output.")
        with init_world(use_cpu=True, timeout_seconds=RANK_TIMEOUT) as world:
            world.barrier()  # until each has seen that the folder is free
            self.folder.mkdir(parents=True, exist_ok=True)
            if world.is_main:
                self._run_on_one_gpu()
            self._run_on_ranks(world)
        if world.is_main:
            print((self.output / "report.md").read_text())
            if failed := [each.name for each in self.results if each.status == "failed"]:
                raise FoundryError(f"These failed: {'; '.join(failed)}. The logs are in {self.folder}.")

    def _report(self, *results: CheckResult) -> None:
        """Add results and write the whole report, so that a job which is cut off leaves one."""
        self.results += results
        add_ratios(self.results)
        card = torch.cuda.get_device_name() if torch.cuda.is_available() else None
        versions = {name: installed_version(name) or "not installed" for name in (*LIBRARIES, *MORE_LIBRARIES)}
        device = card or "none, so all sizes are tiny and the speeds say nothing"
        machine, found = {"card": device, "CPU": describe_machine()} | versions, list(map(asdict, self.results))
        write_json(
            self.output / "report.json", {"format_version": FORMAT_VERSION, "machine": machine, "findings": found}
        )
        (self.output / "report.md").write_text(format_report(machine, self.results))

    def _run_on_one_gpu(self) -> None:
        with_peers = [PEER_CONFIG, *PEERS, f"{PEER_CONFIG}, FP8"]
        speeds = [name for each in self.speed_configs for name in (with_peers if each == PEER_CONFIG else [each])]
        self._run_in_turn([CheckTask("kernels", "kernels"), *(CheckTask("speed", name) for name in speeds)])
        self._run_in_turn([CheckTask("models", name) for name in MODEL_TASKS])
        for part, (name, get_skip_reason) in _OPTIONAL.items():
            if part in self.parts and (reason := get_skip_reason()):
                self._report(CheckResult(part, name, "skipped", note=reason))
            else:
                self._run_in_turn([CheckTask(part, part)])

    def _run_in_turn(self, tasks: list[CheckTask]) -> None:
        """Run those that were asked for, within one limit. None gets over half of it, in case that it hangs."""
        tasks, deadline = [task for task in tasks if task.part in self.parts], time.monotonic() + self.seconds
        for task in tasks:
            most, left = self.seconds / min(len(tasks), 2), deadline - time.monotonic()
            if task.name in FLAGS and task.name not in self.pythons:
                self._report(CheckResult(task.part, task.name, "skipped", note=f"needs {FLAGS[task.name]}"))
            else:  # a speed for which no time is left is no fault, but what is unchecked must not pass
                late: CheckStatus = "skipped" if task.part == "speed" and left < most - 1 else "failed"
                self._report(*self._run_in_child(task, min(most, left), {}, late))

    def _run_on_ranks(self, world: World) -> None:
        if world.size == 1:
            for part in (part for part in ("scaling", "layouts") if part in self.parts):
                self._report(CheckResult(part, "several ranks", "skipped", note="needs a job with several GPUs"))
            return
        names = world.all_gather(os.environ.get("SLURMD_NODENAME") or socket.gethostname(), long_timeout=True)
        nodes = list(dict.fromkeys(names))
        sizes = sorted({len(nodes), *(1 << shift for shift in range(len(nodes).bit_length()))})
        worlds = [(size, [rank for rank, name in enumerate(names) if name in nodes[:size]]) for size in sizes]
        worlds = [(1, [0])] * (len(worlds[0][1]) > 1) + worlds
        tasks = [(CheckTask("layouts", "layouts"), list(range(min(8, 2 ** (world.size.bit_length() - 1)))))]
        for config in self.scaling_configs:
            for size, members in worlds:
                tasks.append((CheckTask("scaling", f"{config}, {len(members)} rank(s) on {size} node(s)"), members))
        for task, members in (each for each in tasks if each[0].part in self.parts):
            (logs := self.folder / f"{task.file_name}-nccl").mkdir(exist_ok=True)
            port = world.all_gather(find_free_port(""), long_timeout=True)[0]
            if world.rank in members:
                place = {"RANK": members.index(world.rank), "WORLD_SIZE": len(members), "MASTER_PORT": port}
                # A rank that Slurm bound to its GPU sees that one alone.
                place["LOCAL_RANK"] = get_rank_info()[2] if torch.cuda.device_count() > 1 else 0
                variables = {name: str(value) for name, value in place.items()} | {"NCCL_DEBUG": "INFO"}
                variables["NCCL_DEBUG_FILE"] = str(logs.absolute()).replace("%", "%%") + "/%h-%p.log"
                results = self._run_in_child(task, self.seconds, variables)
                if world.is_main:
                    self._report(*results)
        world.barrier()

    def _run_in_child(
        self, task: CheckTask, seconds: float, variables: dict[str, str], late: CheckStatus = "failed"
    ) -> list[CheckResult]:
        log.info(f"Checking {task.file_name}")
        command = [sys.executable, str(ROOT / "tools/benchmarks/gpu_check.py"), f"--output={self.folder}"]
        command += [
            f"--task={task.part}:{task.name}",
            *(f"{FLAGS[name]}={each}" for name, each in self.pythons.items()),
        ]
        environment = {name: value for name, value in os.environ.items() if name not in _LAUNCHER_VARIABLES} | variables
        path = self.folder / f"{task.file_name}-{variables.get('RANK', 0)}.log"
        status = _run_with_limit(command, environment, path, seconds)
        results = read_results(self.folder / f"{task.file_name}.jsonl")
        if status is None:
            results.append(
                CheckResult(task.part, task.name, late, note="It was not finished in time. Raise --minutes.")
            )
        elif status:
            last_line = path.read_text(errors="replace").strip().rpartition("\n")[2][:300]
            results.append(
                CheckResult(task.part, task.name, "failed", note=f"It ended with status {status}: {last_line}")
            )
        return results


def _run_with_limit(command: list[str], environment: dict[str, str], log_path: Path, seconds: float) -> int | None:
    """Return the exit status, or None if the time ran out. No process that it started keeps the card."""
    if seconds <= 0:
        return None
    with log_path.open("w") as output:
        child = subprocess.Popen(command, stdout=output, stderr=output, env=environment, start_new_session=True)
    try:
        return child.wait(seconds)
    except subprocess.TimeoutExpired:
        return None
    finally:
        with suppress(ProcessLookupError):
            os.killpg(child.pid, signal.SIGKILL)
        child.wait()
