"""--rollouts node: vLLM's server on the job's last node, while the other nodes train.

The template starts ranks on every node. The first rank of the last node runs the server on all of that node's GPUs.
The two sides talk through files in the job's folder: rank 0 writes what to serve, the server's rank answers with its
address, and rank 0 says when the work is over.

If the server dies, the job fails. A restarted one would sample from the weights on disk, and would be outside the NCCL
group through which TRL sends new ones.

The server's API key is the secret that job.sh gives to all ranks, so it is in no file and no command.
"""

import json
import os
import socket
import sys
import time
import uuid
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from llm_foundry.alignment.rollouts.engines import WITHOUT_VLLM
from llm_foundry.shared.models.vllm_env import require_vllm
from llm_foundry.shared.scheduler.environment import get_job_dir, get_rank_info
from llm_foundry.shared.serving.supervisor import VLLM_SERVE, ServerCommand, ServerProcess
from llm_foundry.shared.utils.errors import FoundryError, UserError
from llm_foundry.shared.utils.files import read_json, write_json
from llm_foundry.shared.utils.logs import log
from llm_foundry.shared.utils.requirements import require_attributes

STARTUP_SECONDS = 1800  # loading and compiling a large model
_POLL_SECONDS = 0.5
_KEY = "LLM_FOUNDRY_RANKS_KEY"


def _get_message_path(name: str) -> Path:
    folder = get_job_dir()
    assert folder
    return folder / f"rollouts-{name}.json"


def _has_message(name: str) -> bool:
    path = _get_message_path(name)
    return path.name in os.listdir(path.parent)  # NFS would cache the absence of one name


@contextmanager
def reserve_rollout_node() -> Iterator[bool]:
    """Yield whether this rank trains. One that does not has served until the others ended."""
    (rank, size, local_rank), nodes = get_rank_info(), int(os.environ.get("SLURM_STEP_NUM_NODES", 1))
    if nodes < 2 or size % nodes or not get_job_dir() or not os.environ.get(_KEY):
        example = "sbatch --nodes=2 alignment/slurm/grpo.sbatch"
        raise UserError(f"--rollouts node needs a job on two or more nodes: {example}")
    require_vllm(WITHOUT_VLLM)
    per_node = size // nodes
    if rank >= size - per_node:
        if local_rank == 0:
            serve(per_node, socket.gethostbyname(socket.gethostname()))
        while not _has_message("over"):  # a site may end a step soon after its first task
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
            write_json(_get_message_path("over"), True)


def start_server(model: str, args: Any) -> str:
    """On rank 0: ask for a server with TRL's settings, and return its URL once it answers."""
    argv = [model, "--max-model-len", str(args.vllm_max_model_length), "--model-impl", args.vllm_model_impl]
    argv += ["--trust-remote-code"] * args.trust_remote_code
    if args.vllm_importance_sampling_correction and args.top_k > 0:
        argv += ["--return-sampling-mask", "--enable-scale-out"]
    write_json(_get_message_path("request"), {"argv": argv, "tensor_parallel": args.vllm_tensor_parallel_size})
    deadline = time.monotonic() + STARTUP_SECONDS
    while not _has_message("url"):
        if time.monotonic() > deadline:
            raise FoundryError(f"The rollout node did not answer. All nodes must share {get_job_dir()}.")
        time.sleep(_POLL_SECONDS)
    _give_trl_the_key()
    return str(read_json(_get_message_path("url")))


def _give_trl_the_key() -> None:
    """TRL has no setting for a key, and one in the URL would be logged and saved with its config."""
    from trl.generation import vllm_generation

    require_attributes(vllm_generation, "VLLMClient")

    class ClientWithKey(vllm_generation.VLLMClient):
        def check_server(self, *arguments: Any, **named: Any) -> None:  # called before the session's first request
            self.session.headers["Authorization"] = f"Bearer {os.environ[_KEY]}"
            self.session.trust_env = False  # a proxy would see the key, and .netrc would replace it
            super().check_server(*arguments, **named)

    vars(vllm_generation)["VLLMClient"] = ClientWithKey


def build_server_command(request: dict[str, Any], gpus: int, host: str) -> ServerCommand:
    """Return `vllm serve` as TRL needs it."""
    replicas, left = divmod(gpus, request["tensor_parallel"])
    if left:
        raise UserError(f"training.vllm_tensor_parallel_size must divide the {gpus} GPUs of the rollout node.")
    name = f"policy-{uuid.uuid4().hex}"  # so that another job's server on the same port cannot pass for ours
    argv = [sys.executable, *VLLM_SERVE, *request["argv"], "--host", host, "--served-model-name", name]
    argv += ["--tensor-parallel-size", str(request["tensor_parallel"]), "--data-parallel-size", str(replicas)]
    argv += ["--weight-transfer-config", json.dumps({"backend": "nccl"}), "--uvicorn-log-level", "warning"]
    # Raw ones would be at temperature 1, and would bias TRL's importance weights.
    argv += ["--logprobs-mode", "processed_logprobs"]
    argv += ["--middleware", "rollout_middleware.RequireKey"]
    # The development mode opens the weights' endpoints.
    env = {"VLLM_SERVER_DEV_MODE": "1", "VLLM_HOST_IP": os.environ.get("VLLM_HOST_IP", host)}
    paths = [str(Path(__file__).with_name("server")), os.environ.get("PYTHONPATH")]
    env["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    return ServerCommand("vllm", argv, name, host, env)


def serve(gpus: int, host: str) -> None:
    """On the rollout node: run the server that rank 0 asks for, until the work is over."""
    while not _has_message("request"):
        if _has_message("over"):
            return
        time.sleep(_POLL_SECONDS)
    command, announced = build_server_command(read_json(_get_message_path("request")), gpus, host), False
    with closing(ServerProcess(command, api_key=os.environ[_KEY])) as server:
        log.info(f"Serving rollouts on {socket.gethostname()}, at {server.url}")
        while not _has_message("over"):
            server.check_alive()
            if not announced and (announced := server.is_ready()):
                write_json(_get_message_path("url"), server.url)
            time.sleep(_POLL_SECONDS)
