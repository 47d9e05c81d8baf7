"""The model behind a chat client: its files if it is served locally, its part of a fingerprint, and the connection."""

import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from llm_foundry.shared.models.files import download_models, hash_model_files, resolve_model_folder
from llm_foundry.shared.models.names import check_pretrained, parse_hub_name
from llm_foundry.shared.models.tokenizer import load_tokenizer, reset_backend_options, serialize_backend
from llm_foundry.shared.serving.client import ChatClient
from llm_foundry.shared.serving.commands import DEFAULT_MAX_MODEL_LEN, build_server_command
from llm_foundry.shared.serving.local_server import LocalServer
from llm_foundry.shared.serving.options import KEY_VARIABLE, SamplingParams, ServerOptions
from llm_foundry.shared.serving.transport import HttpEndpoint, Transport
from llm_foundry.shared.utils.errors import UserError
from llm_foundry.shared.utils.files import digest, read_json
from llm_foundry.shared.utils.hashes import digest_files


def is_local(options: ServerOptions) -> bool:
    return not options.endpoint and options.backend != "litellm"


def get_settings(options: ServerOptions) -> dict[str, Any]:
    """Return the model's part of a fingerprint: a folder's content, or else a name."""
    model: object = options.model
    if is_local(options):
        if hub := parse_hub_name(options.model):
            check_pretrained(hub[0], "--model")
        else:
            model = hash_model_files(resolve_model_folder(options.model))
    tokenizer = options.tokenizer
    if tokenizer and Path(tokenizer).is_dir():
        return {"model": model, "tokenizer": hash_model_files(Path(tokenizer))} | options.settings()
    return {"model": model, "tokenizer": tokenizer} | options.settings()


def get_contents(options: ServerOptions, has_schema: bool) -> dict[str, str]:
    """Return what else changes the replies of a server of ours, for the job's `contents`."""
    found: dict[str, str] = {}
    if is_local(options):
        if options.trust_remote_code and not parse_hub_name(options.model):
            found["the model's code"] = digest_files(sorted(resolve_model_folder(options.model).glob("*.py")))
        if has_schema:  # without the parser, a schema forbids thinking
            found["--reasoning-parser"] = digest(options.reasoning_parser)
    return found


def download(options: ServerOptions) -> None:
    if is_local(options):
        download_models([options.model], options.trust_remote_code)
    if options.tokenizer and parse_hub_name(options.tokenizer):
        load_tokenizer(options.tokenizer)


@dataclass(frozen=True)
class ServedModel:
    """A model that is resolved and checked, but not yet connected to. It pickles."""

    options: ServerOptions
    folder: Path | None
    context: int | None
    """The most tokens of a prompt and its reply, where that is known."""
    tokenizer: str | None
    """The text of its tokenizer.json."""

    @classmethod
    def open(cls, options: ServerOptions, sampling: SamplingParams, commit: str | None = None) -> "ServedModel":
        """Find the model's files, context and tokenizer. `commit` replaces the revision of a model on the Hub."""
        folder, context = None, options.max_model_len
        tokenizer = serialize_backend(load_tokenizer(options.tokenizer)) if options.tokenizer else None
        if is_local(options):
            name = f"{hub[0]}@{commit}" if commit and (hub := parse_hub_name(options.model)) else options.model
            folder = resolve_model_folder(name, with_code=options.trust_remote_code)
            context = context or _read_context_length(folder)
            if not tokenizer and (folder / "tokenizer.json").exists():
                tokenizer = reset_backend_options((folder / "tokenizer.json").read_text("utf-8"))
        if context and sampling.max_new_tokens >= context:
            raise UserError(
                f"--max-new-tokens {sampling.max_new_tokens:,} leaves no room for a prompt in a context of "
                f"{context:,} tokens. Lower it, or raise --max-model-len if the model allows that."
            )
        return cls(options, folder, context, tokenizer)

    @property
    def commit(self) -> str | None:
        """The commit of a model on the Hub, whose cache names a folder by it."""
        return self.folder.name if self.folder and parse_hub_name(self.options.model) else None

    @asynccontextmanager
    async def connect(self, log_path: Path) -> AsyncIterator[ChatClient]:
        """Yield a client. A local server starts now, logs to `log_path`, and ends with the block."""
        async with self._make_transport(log_path) as transport:
            yield ChatClient(transport, self.options, self.context)

    def _make_transport(self, log_path: Path) -> Transport:
        options = self.options
        if self.folder:
            command, concurrency = build_server_command(options, self.folder, self.context)
            return LocalServer(command, concurrency, log_path, options.request_timeout)
        if options.backend == "litellm":
            from llm_foundry.shared.serving.litellm_provider import LiteLLMProvider

            return LiteLLMProvider(options.model, options.endpoint)
        assert options.endpoint
        return HttpEndpoint(options.endpoint, options.model, os.environ.get(KEY_VARIABLE))


def _read_context_length(folder: Path) -> int | None:
    if not (folder / "config.json").exists():
        raise UserError(f"--model {folder} holds no config.json. For a model on a running server, give --endpoint.")
    config = read_json(folder / "config.json")
    config = config.get("text_config") or config
    own = config.get("max_position_embeddings") or config.get("n_positions")
    return min(int(own), DEFAULT_MAX_MODEL_LEN) if own else None
