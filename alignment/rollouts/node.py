"""A node of its own for rollouts. The template starts ranks on every node, and those of the last one step aside.

The first of them runs vLLM's server on all of that node's GPUs. The two sides talk through files in the job's folder:
rank 0 writes what to serve, the server's rank answers with its address, and rank 0 says when the work is over.
"""

import json
import os
import re
import socket
import subprocess
import sys
import time
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from llm_foundry.alignment.rollouts.engines import WITHOUT_VLLM
from llm_foundry.shared.models.vllm_env import require_vllm
from llm_foundry.shared.scheduler.environment import get_job_dir, get_rank_info
from llm_foundry.shared.utils.errors import FoundryError, UserError
from llm_foundry.shared.utils.files import read_json, write_json
from llm_foundry.shared.utils.logs import log
from llm_foundry.shared.utils.ports import find_free_port

STARTING_SECONDS = 1800  # loading and compiling a large model
_POLL_SECONDS = 0.5
_OF_A_RANK = re.compile(r"RANK|LOCAL_RANK|WORLD_SIZE|MASTER_(ADDR|PORT)")


def _file(name: str) -> Path:
    folder = get_job_dir()
    assert folder
    return folder / f"rollouts-{name}.json"


def _is_there(name: str) -> bool:
    return _file(name).name in os.listdir(_file(name).parent)  # NFS would cache the absence of one name


@contextmanager
def divided() -> Iterator[bool]:
    """Yield whether this rank trains. One that does not has served until the others ended."""
    (rank, size, local_rank), nodes = get_rank_info(), int(os.environ.get("SLURM_STEP_NUM_NODES", 1))
    if nodes < 2 or size % nodes or not get_job_dir():
        raise UserError(
            "--rollouts node needs a job on two or more nodes: sbatch --nodes=2 alignment/slurm/grpo.sbatch"
        )
    require_vllm(WITHOUT_VLLM)
    per_node = size // nodes
    if rank >= size - per_node:
        if local_rank == 0:
            _serve(per_node)
        while not _is_there("over"):  # a site may end a step soon after its first task
            time.sleep(_POLL_SECONDS)
        yield False
        return
    os.environ["SLURM_STEP_NUM_TASKS"] = str(size - per_node)
    # The server's workers call rank 0 for the weights, and vLLM would take the interface that faces the internet.
    if rank == 0:
        os.environ.setdefault("VLLM_HOST_IP", socket.gethostbyname(os.environ["MASTER_ADDR"]))
    try:
        yield True
    finally:
        if rank == 0:
            write_json(_file("over"), True)


def start_server(model: str, args: Any) -> str:
    """On rank 0: ask for a server with TRL's settings, and return its URL once it answers."""
    words = [model, "--max-model-len", str(args.vllm_max_model_length), "--model-impl", args.vllm_model_impl]
    words += ["--trust-remote-code"] * args.trust_remote_code
    if args.vllm_importance_sampling_correction and args.top_k > 0:
        words += ["--return-sampling-mask", "--enable-scale-out"]
    write_json(_file("request"), {"words": words, "tensor_parallel": args.vllm_tensor_parallel_size})
    deadline = time.monotonic() + STARTING_SECONDS
    while not _is_there("url"):
        if time.monotonic() > deadline:
            raise FoundryError(f"The rollout node did not answer. All nodes must share {get_job_dir()}.")
        time.sleep(_POLL_SECONDS)
    return str(read_json(_file("url")))


def server_words(request: dict[str, Any], gpus: int, host: str, port: int) -> list[str]:
    """Return the arguments of `vllm serve`."""
    replicas, left = divmod(gpus, request["tensor_parallel"])
    if left:
        raise UserError(f"training.vllm_tensor_parallel_size must divide the {gpus} GPUs of the rollout node.")
    return [
        *request["words"],
        *("--host", host, "--port", str(port), "--uvicorn-log-level", "warning"),
        *("--tensor-parallel-size", str(request["tensor_parallel"]), "--data-parallel-size", str(replicas)),
        *("--weight-transfer-config", json.dumps({"backend": "nccl"})),
        # Raw ones would be at temperature 1, and would bias TRL's importance weights.
        *("--logprobs-mode", "processed_logprobs"),
    ]


def _serve(gpus: int) -> None:
    while not _is_there("request"):
        if _is_there("over"):
            return
        time.sleep(_POLL_SECONDS)
    host = socket.gethostbyname(socket.gethostname())
    port = find_free_port(host)
    command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve"]
    command += server_words(read_json(_file("request")), gpus, host, port)
    variables = {name: value for name, value in os.environ.items() if not _OF_A_RANK.fullmatch(name)}
    variables = {"VLLM_HOST_IP": host} | variables | {"VLLM_SERVER_DEV_MODE": "1"}  # which opens the weights' endpoints
    url, announced = f"http://{host}:{port}", False
    log.info(f"Serving rollouts on {socket.gethostname()}, at {url}")
    with subprocess.Popen(command, env=variables) as server:
        try:
            while not _is_there("over"):
                if server.poll() is not None:
                    raise FoundryError(f"vLLM's server ended with status {server.returncode}. Its log is above.")
                if not announced and (announced := _answers(url)):
                    write_json(_file("url"), url)
                time.sleep(_POLL_SECONDS)
        finally:
            server.terminate()
            try:
                server.wait(60)
            except subprocess.TimeoutExpired:
                server.kill()


def _answers(url: str) -> bool:
    try:
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"{url}/health", timeout=5):
            return True
    except OSError:
        return False
