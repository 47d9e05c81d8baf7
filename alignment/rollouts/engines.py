"""Which engine samples completions: vLLM beside the trainer, a vLLM server, or transformers."""

import argparse
from typing import Any
from urllib.parse import urlsplit

from llm_foundry.shared.models.vllm_env import require_vllm
from llm_foundry.shared.utils.logs import log

ENGINES = ("auto", "colocate", "node", "transformers")
WITHOUT_VLLM = "waive it with --rollouts transformers, which wastes most of a GPU's time"


def engine_or_url(text: str) -> str:
    url = urlsplit(text)
    if text not in ENGINES and not (url.scheme in ("http", "https") and url.hostname):
        raise argparse.ArgumentTypeError(f"'{text}' is none of {', '.join(ENGINES)}, nor a URL")
    return text


def add_engine_config(
    values: dict[str, Any], engine: str, on_gpu: bool, length: int, stop_ids: list[int]
) -> dict[str, Any]:
    """Return the keys of TRL's config, with those that select the engine."""
    if engine == "transformers" or (engine == "auto" and not on_gpu):
        log.info("Rollouts come from transformers.")
        return values
    require_vllm(WITHOUT_VLLM)
    # vLLM reads its stop tokens from the model's folder, which does not know a new template's.
    sampling = {"stop_token_ids": stop_ids} | (values.get("generation_kwargs") or {})
    values = {"vllm_max_model_length": length} | values | {"use_vllm": True, "generation_kwargs": sampling}
    if engine in ("auto", "colocate"):
        log.info("Rollouts come from vLLM, on the training GPUs.")
        return values | {"vllm_mode": "colocate"}
    log.info("Rollouts come from a vLLM server.")
    url = {} if engine == "node" else {"vllm_server_base_url": engine.rstrip("/").removesuffix("/v1")}
    return values | {"vllm_mode": "server"} | url
