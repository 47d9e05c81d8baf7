"""Options and flags that say which model answers, how it samples, and how it is served."""

import argparse
import ipaddress
import json
import re
import shlex
from dataclasses import dataclass
from typing import Any, ClassVar
from urllib.parse import urlsplit

from llm_foundry.shared import flags
from llm_foundry.shared.utils.logs import find_secret_variables

BACKENDS = ("auto", "vllm", "sglang", "transformers")
KEY_VARIABLE = "OPENAI_API_KEY"
_SECRET_NAME = r"(?:[\w-]*(?:api[_-]?key|access[_-](?:key|token)|hf[_-]token|secret[_-]key|password)|authorization)"
_SECRET = re.compile(rf'"{_SECRET_NAME}"\s*:\s*"|--{_SECRET_NAME}\b', re.IGNORECASE)


@dataclass(frozen=True)
class SamplingParams:
    """How a reply is sampled. The defaults leave the model's distribution as it is."""

    ALWAYS_RECORDED: ClassVar = ["temperature", "top_k", "top_p", "repetition_penalty", "max_new_tokens", "thinking"]
    ALWAYS_RECORDED += ["extra_body", "seed"]

    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    repetition_penalty: float = 1.0
    max_new_tokens: int = 4096
    thinking: bool | None = None
    extra_body: dict[str, Any] | None = None
    seed: int = 0


@dataclass(frozen=True)
class ServerOptions:
    """Which model answers: an endpoint or a server to start, and the client's timeouts and retries."""

    model: str
    endpoint: str | None = None
    tokenizer: str | None = None
    backend: str = "auto"
    concurrency: int | None = None
    request_timeout: float = 1800
    retries: int = 5
    patience: float = 900
    tensor_parallel: int = 1
    pipeline_parallel: int = 1
    data_parallel: int | None = None
    max_model_len: int | None = None
    quantization: str | None = None
    kv_cache_dtype: str | None = None
    speculative_config: dict[str, Any] | None = None
    reasoning_parser: str | None = None
    gpu_memory_utilization: float | None = None
    trust_remote_code: bool = False
    server_args: list[str] | None = None

    def settings(self) -> dict[str, Any]:
        """Return what changes replies by more than rounding. A server may move or grow between restarts."""
        return {name: getattr(self, name) for name in ("max_model_len", "quantization", "kv_cache_dtype")}


def is_loopback(url: str) -> bool:
    host = urlsplit(url).hostname or ""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _endpoint(text: str) -> str:
    url = urlsplit(text)
    if url.scheme not in ("http", "https") or not url.hostname or url.port == 0:
        raise argparse.ArgumentTypeError("it must be a URL such as http://node7:8000/v1")
    if url.username or url.query:
        raise argparse.ArgumentTypeError(f"it must hold no credential or query. Put a key in ${KEY_VARIABLE}")
    return text.rstrip("/").removesuffix("/chat/completions")


def _refuse_secrets(text: str) -> str:
    if _SECRET.search(text) or any(value in text for value in find_secret_variables().values()):
        raise argparse.ArgumentTypeError("it is recorded, so it must hold no key. Put that in its client's variable")
    return text


def _shell_words(text: str) -> list[str]:
    return shlex.split(_refuse_secrets(text))


def json_object(text: str) -> dict[str, Any]:
    try:
        value = json.loads(_refuse_secrets(text))
    except (ValueError, RecursionError) as error:
        raise argparse.ArgumentTypeError(f"it is not valid JSON ({error})") from None
    if not isinstance(value, dict):
        raise argparse.ArgumentTypeError("it must be a JSON object")
    return value


def add_model_flags(parser: argparse.ArgumentParser, sampling: SamplingParams, backends: tuple[str, ...]) -> None:
    """Add the flags of `ServerOptions` and `SamplingParams`. `sampling` holds the script's defaults."""
    add, count, positive = parser.add_argument, flags.at_least(1), flags.positive_number
    add("--model", required=True, help="a folder or OWNER/NAME[@REVISION] on the Hub; with --endpoint, its name there")
    add("--endpoint", type=_endpoint, metavar="URL", help=f"a running server's …/v1; a key goes in ${KEY_VARIABLE}")
    add("--tokenizer", help="to measure inputs for an --endpoint; without it, a token is taken to be three bytes")

    flags.add_temperature_flag(group := parser.add_argument_group("sampling"), sampling.temperature)
    add = group.add_argument
    add("--top-k", type=flags.at_least(0), default=sampling.top_k, metavar="N", help="0 is off")
    add("--top-p", type=flags.share, default=sampling.top_p, metavar="SHARE", help="1 is off")
    add("--repetition-penalty", type=positive, default=sampling.repetition_penalty, metavar="X", help="1 is off")
    add("--max-new-tokens", type=count, default=sampling.max_new_tokens, metavar="N", help="reasoning included")
    add("--thinking", action=argparse.BooleanOptionalAction, help="the chat template decides if not given")
    add("--extra-body", type=json_object, metavar="JSON", help="more fields for each request; null removes one")
    add("--seed", type=flags.at_least(0), default=sampling.seed, metavar="N", help="fixes each request's own seed")

    add, defaults = parser.add_argument_group("requests").add_argument, ServerOptions
    add("--concurrency", type=count, metavar="N", help="at once; 500, or 1,152 for each replica that is started")
    add("--request-timeout", type=positive, default=defaults.request_timeout, metavar="SECONDS", help="for one reply")
    add("--retries", type=flags.at_least(0), default=defaults.retries, metavar="N", help="before a request has failed")
    add("--patience", type=positive, default=defaults.patience, metavar="SECONDS", help="with a server that is down")

    add = parser.add_argument_group("the server that is started without --endpoint").add_argument
    add("--backend", choices=backends, default="auto", help="auto is vLLM or else SGLang, given a GPU")
    add("--tensor-parallel", type=count, default=1, metavar="N", help="GPUs that share each layer")
    add("--pipeline-parallel", type=count, default=1, metavar="N", help="stages of layers")
    add("--data-parallel", type=count, metavar="N", help="replicas; as many as the GPUs allow if not given")
    add("--max-model-len", type=count, metavar="N", help="prompt and reply; the model's, up to 32,768, if not given")
    methods = "such as fp8, or for transformers bnb-4bit or bnb-8bit; a quantised model needs none"
    add("--quantization", metavar="METHOD", help=methods)
    add("--kv-cache-dtype", metavar="TYPE", help="such as fp8")
    add("--speculative-config", type=json_object, metavar="JSON", help="vLLM's settings for speculative decoding")
    add("--reasoning-parser", metavar="NAME", help="such as qwen3; a thinking model needs it under a schema")
    add("--gpu-memory-utilization", type=flags.share, metavar="SHARE", help="of each GPU's memory")
    add("--trust-remote-code", action="store_true", help="run the Python files that come with the model")
    add("--server-args", type=_shell_words, metavar="WORDS", help="more of its flags: --server-args='--enforce-eager'")
