"""The checks of the cluster test. Each says which jobs it needs, and judges what they left in its folder.

The jobs are built from the templates and the profile, as those of submit.py are. None asks for more than ten minutes,
except the array's follow-up job, which asks for up to an hour and needs seconds.
"""

import json
import re
from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from pathlib import Path
from typing import ClassVar

from llm_foundry.shared.scheduler.arrays import load_array_profile
from llm_foundry.shared.scheduler.job_files import JobCommand, JobTemplate, SbatchOptions
from llm_foundry.shared.scheduler.profile import ClusterProfile
from llm_foundry.shared.scheduler.resources import ResourceRequest
from llm_foundry.shared.scheduler.slurm import escape_log_path
from llm_foundry.shared.scheduler.submit import build_job_options, make_job_name
from llm_foundry.shared.stages.manifest import find_manifest
from llm_foundry.shared.stages.status import Attempt
from llm_foundry.shared.utils.errors import FoundryError
from llm_foundry.shared.utils.files import read_json
from llm_foundry.shared.utils.formatting import format_list
from llm_foundry.tools.diagnosis.cluster.options import ClusterTestOptions

JOB_SECONDS = 10 * 60
# Templates ask for their signal 90 seconds before the limit, and Slurm may send it up to a minute earlier.
HANDOVER_SECONDS = 3 * 60
ARRAY_TASKS = 2
PROBE = "tools/diagnosis/cluster/probe.py"
_SMALL = ResourceRequest(gpus=0, cpus=1, memory=4 << 10)

Job = tuple[SbatchOptions, JobCommand]


class Skipped(Exception):
    """A check does not apply to this cluster, for the reason that is given."""


@dataclass
class ClusterCheck(ABC):
    """A check that runs as Slurm jobs."""

    name: ClassVar[str]
    site: ClusterProfile
    options: ClusterTestOptions
    folder: Path

    def __post_init__(self) -> None:
        self.job_name = make_job_name(f"doctor_{self.name}")
        self.gpus = int(self.site["test_gpus"] or 0) if self.options.gpus is None else self.options.gpus

    @abstractmethod
    def plan(self) -> list[Job]:
        """Return the jobs, of which each is to wait for the one before. Raises `Skipped`."""

    @abstractmethod
    def judge(self) -> str:
        """Say what the ended jobs have shown. Raises `FoundryError` if that is not enough, or `Skipped`."""

    def prepare(self) -> None:
        self.folder.mkdir()

    def list_job_names(self) -> list[str]:
        return [self.job_name]

    def list_logs(self) -> list[Path]:
        return sorted(self.folder.glob("slurm-*.out"))

    def _make_job(self, like: str, request: ResourceRequest, *argv: object, script: str | None = None) -> Job:
        """Return a job from the template of the script `like`, which runs that script or `script`."""
        template = JobTemplate.of(like)
        partition = self.options.partition or self.site["test_gpu_partition" if request.gpus else "test_cpu_partition"]
        request = replace(request, partition=partition or None, time=request.time or JOB_SECONDS)
        lines = build_job_options(self.site, template, request, self.job_name)
        lines |= {"output": f"{escape_log_path(self.folder)}/slurm-%j.out", "open-mode": "append"}
        return lines, JobCommand(script or like, list(map(str, argv)), template.mode)

    def _read(self, name: str, otherwise: str) -> dict[str, str]:
        if not (self.folder / name).exists():
            raise FoundryError(otherwise)
        return dict(read_json(self.folder / name))


class NodesCheck(ClusterCheck):
    """Two nodes check their software, meet, and all-reduce."""

    name = "nodes"

    def plan(self) -> list[Job]:
        argv = ["--extras", "distributed", "--folders", self.folder, "--sizes", "1M", "64M"]
        return [self._make_job("tools/doctor.py", ResourceRequest(nodes=2, gpus=self.gpus), *argv)]

    def judge(self) -> str:
        text = "".join(path.read_text(errors="replace") for path in self.list_logs())
        if not (timing := re.search(r"^ok +all-reduce +(64M over .*)", text, re.MULTILINE)):
            raise FoundryError("The two nodes did not finish their all-reduce.")
        if self.gpus and "NCCL" not in timing[1]:
            raise FoundryError("The nodes were given GPUs, but torch used their CPUs.")
        software = re.findall(r"^(?:ok +(?:torch|driver) +|(?=WARN))(.*)", text, re.MULTILINE)
        return "\n".join([f"Two nodes all-reduced {timing[1]}.", *software])


class ArrayCheck(ClusterCheck):
    """A job submits a data stage's array and its follow-up job, as a recipe's step does."""

    name = "array"

    def plan(self) -> list[Job]:
        try:
            load_array_profile(self.site["cluster"])
        except FoundryError as error:
            raise Skipped(str(error)) from None
        partition = self.options.partition or self.site["test_cpu_partition"]
        argv: list[object] = ["--input", self.folder / "texts", "--output", self.folder / "stage"]
        argv += ["--executor", "slurm", "--tasks", ARRAY_TASKS, "--no-wait"]
        argv += ResourceRequest(partition or None, JOB_SECONDS).to_argv()
        return [self._make_job("data/formatting/convert.py", _SMALL, *argv)]

    def prepare(self) -> None:
        (self.folder / "texts").mkdir(parents=True)
        for number in range(ARRAY_TASKS):
            (self.folder / f"texts/{number}.jsonl").write_text(json.dumps({"text": f"Task {number}."}) + "\n")

    def list_job_names(self) -> list[str]:
        attempt = Attempt.read(self.folder / "stage")
        return [self.job_name, *([attempt.job_name] if attempt and attempt.job_name else [])]

    def list_logs(self) -> list[Path]:
        return [*super().list_logs(), *sorted(self.folder.glob("stage/logs/slurm/*.log"))]

    def judge(self) -> str:
        manifest = find_manifest(self.folder / "stage")
        if not manifest or manifest["counts"]["written"] != ARRAY_TASKS:
            raise FoundryError("A data stage with --executor slurm did not finish.")
        return f"A job submitted an array of {ARRAY_TASKS} tasks, and the follow-up job finished the stage."


class HandoverCheck(ClusterCheck):
    """A job with training's template runs into its time limit and goes on, while another job waits for it."""

    name = "handover"

    def plan(self) -> list[Job]:
        request = replace(_SMALL, nodes=1, time=HANDOVER_SECONDS)
        return [
            self._make_job("distributed/train.py", request, "outlast", self.folder, script=PROBE),
            self._make_job(PROBE, request, "follow", self.folder),
        ]

    def judge(self) -> str:
        first = self._read("stopped.json", "The job did not stop by itself before its time limit.")
        second = self._read("continued.json", "The job stopped before its time limit, and was not continued.")
        if not self._read("followed.json", "The job was continued, but the job that waited for it did not run.")[
            "after"
        ]:
            raise FoundryError("The dependent job started before the work that it waits for was finished.")
        how = "was requeued" if first["job"] == second["job"] else "handed over to a successor"
        return f"A job stopped on {first['reason']} and {how}. Its dependent job waited for the end."


class KernelsCheck(ClusterCheck):
    """The GPU check compares each installed kernel with plain PyTorch."""

    name = "gpu"

    def plan(self) -> list[Job]:
        if not self.gpus:
            raise Skipped("The test asks for no GPUs (--gpus, or the setting test_gpus).")
        argv = ["--output", self.folder / "check", "--parts", "kernels", "--minutes", JOB_SECONDS // 60 - 2]
        return [self._make_job("tools/benchmarks/gpu_check.py", ResourceRequest(nodes=1, gpus=1), *argv)]

    def judge(self) -> str:
        if not (path := self.folder / "check/report.json").exists():
            raise FoundryError("The GPU check wrote no report.")
        report = read_json(path)
        if (card := report["machine"]["card"]).startswith("none"):
            raise FoundryError("The node was given a GPU, but torch used its CPUs.")
        if failed := [f"{each['name']} ({each['note']})" for each in report["findings"] if each["status"] == "failed"]:
            raise FoundryError(f"The GPU check failed on {card}: {format_list(failed)}.")
        statuses = [each["status"] for each in report["findings"]]
        if "passed" not in statuses:
            raise Skipped(f"No kernel is installed that {card} can use.")
        rest = f"{statuses.count('skipped')} are not installed or not for this card"
        return f"{statuses.count('passed')} kernel(s) agree with plain PyTorch on {card}; {rest}."


class ServerCheck(ClusterCheck):
    """Each installed model server answers generate.py, with a random model that the job makes."""

    name = "server"

    def plan(self) -> list[Job]:
        request = ResourceRequest(gpus=min(self.gpus, 1))
        lines, command = self._make_job("synthetic/generate.py", request, "serve", self.folder, script=PROBE)
        lines.pop("signal", None)  # a server that hangs is to end with this job
        return [(lines, replace(command, variables={"LLM_FOUNDRY_MAX_REQUEUES": "0"}))]

    def list_logs(self) -> list[Path]:
        return [*super().list_logs(), *sorted(self.folder.glob("*/logs/**/server*.log"))]

    def judge(self) -> str:
        served = self._read("served.json", "A model server did not answer.")
        if not served["answered"]:
            raise Skipped(served["note"])
        return f"generate.py started {served['answered']}, and got its replies. {served['note']}".strip()


JOB_CHECKS: tuple[type[ClusterCheck], ...] = (NodesCheck, ArrayCheck, HandoverCheck, KernelsCheck, ServerCheck)
