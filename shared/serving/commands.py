"""Command lines for `vllm serve` and `transformers serve`, and the choice between them."""

import json
import os
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

from llm_foundry.shared.models.vllm_env import BUILD_COMMAND, make_missing_vllm_error
from llm_foundry.shared.scheduler.environment import get_allocated_gpus
from llm_foundry.shared.serving.options import ServerOptions
from llm_foundry.shared.serving.supervisor import LOOPBACK, VLLM_SERVE, ServerCommand
from llm_foundry.shared.utils.errors import UserError
from llm_foundry.shared.utils.logs import log

DEFAULT_MAX_MODEL_LEN = 32_768  # vLLM refuses to start if one sequence of a model's full length does not fit
# vLLM runs up to 1,024 sequences on a large card. The rest wait in its queue, so that a freed place is filled at once.
REQUESTS_PER_REPLICA = 1024 + 128

_VLLM_PYTHON = "LLM_FOUNDRY_VLLM_PYTHON"
_VLLM_ONLY = ("kv_cache_dtype", "speculative_config", "reasoning_parser", "gpu_memory_utilization")
_PARALLEL_SIZES = ("tensor_parallel", "pipeline_parallel", "data_parallel")
# The program `transformers` would first ask a package index for updates.
_TRANSFORMERS = "from transformers.cli.transformers import app; app()"


def find_vllm_python() -> str | None:
    """Return the Python that has vLLM. That pins its own torch, so jobs name a separate environment."""
    return os.environ.get(_VLLM_PYTHON) or (sys.executable if find_spec("vllm") else None)


def count_visible_gpus() -> int:
    """Count the job's GPUs without torch, which this process does not otherwise need."""
    if not shutil.which("nvidia-smi"):
        return 0
    output = subprocess.run(["nvidia-smi", "--list-gpus"], capture_output=True, text=True).stdout
    present = sum(line.startswith("GPU ") for line in output.splitlines())
    return present if (given := get_allocated_gpus()) is None else min(present, given)


def build_server_command(options: ServerOptions, folder: Path, context: int | None) -> tuple[ServerCommand, int]:
    """Return the command, and how many requests at once keep its server busy."""
    python, gpus = find_vllm_python(), count_visible_gpus()
    if options.backend == "vllm" and not python:
        raise make_missing_vllm_error(f"set {_VLLM_PYTHON}")
    if python and (options.backend == "vllm" or (options.backend == "auto" and gpus)):
        return _build_vllm_command(options, folder, context, python, gpus)
    if gpus and options.backend == "auto":
        log.warning(f"vLLM is not installed, so the GPU will answer one request at a time. Run `{BUILD_COMMAND}`.")
    return _build_transformers_command(options, folder, gpus)


def _build_vllm_command(
    options: ServerOptions, folder: Path, context: int | None, python: str, gpus: int
) -> tuple[ServerCommand, int]:
    per_replica = options.tensor_parallel * options.pipeline_parallel
    replicas = options.data_parallel or max(1, gpus // per_replica)
    if gpus and replicas * per_replica > gpus:
        raise UserError(
            f"--tensor-parallel, --pipeline-parallel and --data-parallel need {replicas * per_replica} GPUs, "
            f"and this node has {gpus} for the job."
        )
    if (idle := gpus - replicas * per_replica) > 0:
        log.warning(f"{idle} of the {gpus} GPUs will be idle.")
    flags = {
        "host": LOOPBACK,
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
    argv = [python, *VLLM_SERVE, str(folder), "--disable-uvicorn-access-log"]
    argv += [word for name, value in flags.items() if value for word in (f"--{name}", str(value))]
    return ServerCommand("vllm", argv + _extra_args(options), options.model), REQUESTS_PER_REPLICA * replicas


def _build_transformers_command(options: ServerOptions, folder: Path, gpus: int) -> tuple[ServerCommand, int]:
    for module in ("torch", "fastapi", "uvicorn", "openai", "accelerate"):
        if not find_spec(module):
            raise ModuleNotFoundError(name=module)
    ignored = [name for name in _VLLM_ONLY if getattr(options, name)]
    ignored += [name for name in _PARALLEL_SIZES if getattr(options, name) not in (None, 1)]
    if ignored:
        log.warning(f"Only vLLM has {', '.join('--' + name.replace('_', '-') for name in ignored)}.")
    argv = [sys.executable, "-P", "-c", _TRANSFORMERS, "serve", str(folder), "--host", LOOPBACK]
    argv += ["--quantization", options.quantization] if options.quantization else []
    argv += [] if gpus else ["--dtype", "float32"]  # most CPUs are far slower in bfloat16
    return ServerCommand("transformers", argv + _extra_args(options), str(folder)), 2


def _extra_args(options: ServerOptions) -> list[str]:
    return ["--trust-remote-code"] * options.trust_remote_code + (options.server_args or [])
