"""vLLM pins its own torch, so it lives in an environment of its own."""

import os
from importlib.util import find_spec

from llm_foundry.shared.utils.errors import UserError

BUILDER = "bash alignment/slurm/create_venv.sh"
# vLLM and TRL would report each run to their makers.
NO_TELEMETRY = {"VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}


def vllm_is_missing(otherwise: str) -> UserError:
    return UserError(f"vLLM is not installed. Build its environment with `{BUILDER}`, or {otherwise}.")


def require_vllm(otherwise: str = "use --backend transformers") -> None:
    """Call this before importing it."""
    if find_spec("vllm") is None:
        raise vllm_is_missing(otherwise)
    os.environ.update(NO_TELEMETRY)
