"""Command lines for `vllm serve`, `sglang serve` and our transformers server, and the choice between them.

A replica gets 1,152 requests at once: the 1,024 sequences that vLLM runs on a large card, and a queue. For SGLang,
--max-model-len becomes --context-length, --gpu-memory-utilization --mem-fraction-static, and the cache type fp8
fp8_e4m3. Its speculative decoding needs its own flags in --server-args.
"""

import json
import os
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

from llm_foundry.shared.models.vllm_env import get_build_command, make_missing_vllm_error
from llm_foundry.shared.scheduler.environment import get_allocated_gpus
from llm_foundry.shared.serving.options import ServerOptions
from llm_foundry.shared.serving.supervisor import LOOPBACK, VLLM_SERVE, ServerCommand
from llm_foundry.shared.utils.errors import UserError
from llm_foundry.shared.utils.logs import log

DEFAULT_MAX_MODEL_LEN = 32_768  # vLLM refuses to start if one sequence of a model's full length does not fit
# vLLM runs up to 1,024 sequences on a large card. The rest wait in its queue, so that a freed place is filled at once.
REQUESTS_PER_REPLICA = 1024 + 128
TRANSFORMERS_BATCH_SIZE = 128
SERVER_KEY = "LLM_FOUNDRY_SERVER_KEY"

SGLANG_PACKAGE = "sglang==1.0.1"  # whose source our flags follow

_VLLM_PYTHON, _SGLANG_PYTHON = "LLM_FOUNDRY_VLLM_PYTHON", "LLM_FOUNDRY_SGLANG_PYTHON"
_GPU_SERVER_OPTIONS = ("kv_cache_dtype", "speculative_config", "reasoning_parser", "gpu_memory_utilization")
_PARALLEL_SIZES = ("tensor_parallel", "pipeline_parallel", "data_parallel")
_TRANSFORMERS = f"""import runpy
runpy.run_path({str(Path(__file__).resolve().parents[1] / "checkout.py")!r})
from llm_foundry.shared.serving.transformers_server import main
main()"""
# SGLang takes its key only as a flag. One that is added inside the process is not shown by `ps`.
_SGLANG = f"""import os, sys
from sglang.cli.main import main
sys.argv += ["--api-key", os.environ["{SERVER_KEY}"]]
main()"""


def find_vllm_python() -> str | None:
    """Return the Python that has vLLM. That pins its own torch, so jobs name a separate environment."""
    return os.environ.get(_VLLM_PYTHON) or (sys.executable if find_spec("vllm") else None)


def find_sglang_python() -> str | None:
    return os.environ.get(_SGLANG_PYTHON) or (sys.executable if find_spec("sglang") else None)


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
    if options.backend == "sglang" or (options.backend == "auto" and gpus and not python and find_sglang_python()):
        return _build_sglang_command(options, folder, context, gpus)
    if options.backend == "vllm" and not python:
        raise make_missing_vllm_error(f"set {_VLLM_PYTHON}")
    if python and (options.backend == "vllm" or (options.backend == "auto" and gpus)):
        return _build_vllm_command(options, folder, context, python, gpus)
    if gpus and options.backend == "auto":
        log.warning(f"vLLM is not installed, so the GPU will be far slower. Run `{get_build_command()}`.")
    return _build_transformers_command(options, folder, context)


def _count_replicas(options: ServerOptions, gpus: int) -> int:
    per_replica = options.tensor_parallel * options.pipeline_parallel
    replicas = options.data_parallel or max(1, gpus // per_replica)
    if gpus and replicas * per_replica > gpus:
        raise UserError(
            f"--tensor-parallel, --pipeline-parallel and --data-parallel need {replicas * per_replica} GPUs, "
            f"and this node has {gpus} for the job."
        )
    if (idle := gpus - replicas * per_replica) > 0:
        log.warning(f"{idle} of the {gpus} GPUs will be idle.")
    return replicas


def _build_vllm_command(
    options: ServerOptions, folder: Path, context: int | None, python: str, gpus: int
) -> tuple[ServerCommand, int]:
    replicas = _count_replicas(options, gpus)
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
    argv = [python, *VLLM_SERVE, str(folder), "--disable-uvicorn-access-log", *_format_flags(flags)]
    return ServerCommand("vllm", argv + _extra_args(options), options.model), REQUESTS_PER_REPLICA * replicas


def _build_sglang_command(
    options: ServerOptions, folder: Path, context: int | None, gpus: int
) -> tuple[ServerCommand, int]:
    if not (python := find_sglang_python()):
        raise UserError(
            f"SGLang is not installed. It pins its own torch, so install {SGLANG_PACKAGE} in a new environment, "
            f"and set {_SGLANG_PYTHON} to its Python."
        )
    if options.speculative_config:
        raise UserError("--speculative-config is vLLM's. For SGLang, give --server-args='--speculative-algorithm …'.")
    replicas = _count_replicas(options, gpus)
    flags = {
        "model-path": folder,
        "host": LOOPBACK,
        "served-model-name": options.model,
        "sampling-defaults": "openai",  # and not the model's own, as for vLLM
        "log-level-http": "warning",
        "tensor-parallel-size": options.tensor_parallel,
        "pipeline-parallel-size": options.pipeline_parallel,
        "data-parallel-size": replicas,
        "context-length": context,
        "quantization": options.quantization,
        "kv-cache-dtype": "fp8_e4m3" if options.kv_cache_dtype == "fp8" else options.kv_cache_dtype,
        "reasoning-parser": options.reasoning_parser,
        "mem-fraction-static": options.gpu_memory_utilization,
    }
    argv = [python, "-P", "-c", _SGLANG, "serve", *_format_flags(flags), *_extra_args(options)]
    command = ServerCommand("sglang", argv, options.model, key_variable=SERVER_KEY, health_path="/health")
    return command, REQUESTS_PER_REPLICA * replicas


def _format_flags(flags: dict[str, object]) -> list[str]:
    return [word for name, value in flags.items() if value for word in (f"--{name}", str(value))]


def _build_transformers_command(options: ServerOptions, folder: Path, context: int | None) -> tuple[ServerCommand, int]:
    for module in ("torch", "accelerate"):
        if not find_spec(module):
            raise ModuleNotFoundError(name=module)
    ignored = [name for name in _GPU_SERVER_OPTIONS if getattr(options, name)]
    ignored += [name for name in _PARALLEL_SIZES if getattr(options, name) not in (None, 1)]
    if ignored:
        log.warning(f"--backend transformers has no {', '.join('--' + name.replace('_', '-') for name in ignored)}.")
    flags = _format_flags({"max-model-len": context, "quantization": options.quantization})
    argv = [sys.executable, "-P", "-c", _TRANSFORMERS, str(folder), *flags, *_extra_args(options)]
    return ServerCommand("transformers", argv, str(folder), key_variable=SERVER_KEY), 2 * TRANSFORMERS_BATCH_SIZE


def _extra_args(options: ServerOptions) -> list[str]:
    return ["--trust-remote-code"] * options.trust_remote_code + (options.server_args or [])
