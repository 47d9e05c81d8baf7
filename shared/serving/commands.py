"""Which server to start for a model, and its command line."""

import json
import os
import shutil
import subprocess
import sys
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

from llm_foundry.shared.models.vllm_env import BUILD_COMMAND, make_missing_vllm_error
from llm_foundry.shared.scheduler.environment import get_allocated_gpus
from llm_foundry.shared.serving.options import ServerOptions
from llm_foundry.shared.utils.errors import UserError
from llm_foundry.shared.utils.logs import log

HOST = "127.0.0.1"
LONGEST_USUAL_CONTEXT = 32_768  # vLLM refuses to start if one sequence of a model's full length does not fit
# vLLM runs up to 1,024 sequences on a large card. The rest wait in its queue, so that a freed place is filled at once.
REQUESTS_PER_REPLICA = 1024 + 128

_VLLM_PYTHON = "LLM_FOUNDRY_VLLM_PYTHON"
_VLLM_ONLY = ("kv_cache_dtype", "speculative_config", "reasoning_parser", "gpu_memory_utilization")
_DEGREES = ("tensor_parallel", "pipeline_parallel", "data_parallel")
# The program `transformers` would first ask a package index for updates.
_TRANSFORMERS = "from transformers.cli.transformers import app; app()"


@dataclass(frozen=True)
class Launch:
    backend: str
    words: list[str]
    """The command, but for its port."""
    served_name: str
    concurrency: int


def vllm_python() -> str | None:
    """vLLM pins its own torch, so jobs name the Python of its own environment."""
    return os.environ.get(_VLLM_PYTHON) or (sys.executable if find_spec("vllm") else None)


def visible_gpus() -> int:
    """Count without torch, which this process does not otherwise need."""
    if not shutil.which("nvidia-smi"):
        return 0
    listed = subprocess.run(["nvidia-smi", "--list-gpus"], capture_output=True, text=True).stdout
    present = sum(line.startswith("GPU ") for line in listed.splitlines())
    return present if (given := get_allocated_gpus()) is None else min(present, given)


def plan_launch(options: ServerOptions, folder: Path, context: int | None) -> Launch:
    python, gpus = vllm_python(), visible_gpus()
    if options.backend == "vllm" and not python:
        raise make_missing_vllm_error(f"set {_VLLM_PYTHON}")
    if python and (options.backend == "vllm" or (options.backend == "auto" and gpus)):
        return _vllm(options, folder, context, python, gpus)
    if gpus and options.backend == "auto":
        log.warning(f"vLLM is not installed, so the GPU will answer one request at a time. Run `{BUILD_COMMAND}`.")
    return _transformers(options, folder, gpus)


def _vllm(options: ServerOptions, folder: Path, context: int | None, python: str, gpus: int) -> Launch:
    per_replica = options.tensor_parallel * options.pipeline_parallel
    replicas = options.data_parallel or max(1, gpus // per_replica)
    if gpus and replicas * per_replica > gpus:
        raise UserError(
            f"--tensor-parallel, --pipeline-parallel and --data-parallel need {replicas * per_replica} GPUs, "
            f"and this node has {gpus} for the job."
        )
    if (idle := gpus - replicas * per_replica) > 0:
        log.warning(f"{idle} of the {gpus} GPUs will be idle.")
    valued = {
        "host": HOST,
        "served-model-name": options.model,
        "generation-config": "vllm",  # or the model's own min_p and penalties would apply, and no record would say so
        "tensor-parallel-size": options.tensor_parallel,
        "pipeline-parallel-size": options.pipeline_parallel,
        "data-parallel-size": replicas,
        "max-model-len": context,
        "quantization": options.quantization,
        "kv-cache-dtype": options.kv_cache_dtype,
        "speculative-config": options.speculative_config and json.dumps(options.speculative_config),
        "reasoning-parser": options.reasoning_parser,
        "gpu-memory-utilization": options.gpu_memory_utilization,
    }
    words = [python, "-P", "-m", "vllm.entrypoints.cli.main", "serve", str(folder), "--disable-uvicorn-access-log"]
    words += [word for name, value in valued.items() if value for word in (f"--{name}", str(value))]
    return Launch("vllm", words + _last_words(options), options.model, REQUESTS_PER_REPLICA * replicas)


def _transformers(options: ServerOptions, folder: Path, gpus: int) -> Launch:
    for module in ("torch", "fastapi", "uvicorn", "openai", "accelerate"):
        if not find_spec(module):
            raise ModuleNotFoundError(name=module)
    ignored = [name for name in _VLLM_ONLY if getattr(options, name)]
    ignored += [name for name in _DEGREES if getattr(options, name) not in (None, 1)]
    if ignored:
        log.warning(f"Only vLLM has {', '.join('--' + name.replace('_', '-') for name in ignored)}.")
    words = [sys.executable, "-P", "-c", _TRANSFORMERS, "serve", str(folder), "--host", HOST]
    words += ["--quantization", options.quantization] if options.quantization else []
    words += [] if gpus else ["--dtype", "float32"]  # most CPUs are far slower in bfloat16
    return Launch("transformers", words + _last_words(options), str(folder), concurrency=2)


def _last_words(options: ServerOptions) -> list[str]:
    return ["--trust-remote-code"] * options.trust_remote_code + (options.server_args or [])
