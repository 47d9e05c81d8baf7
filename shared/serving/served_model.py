"""The model that a run talks to: its files if it is served here, its context length, and the way to it."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from llm_foundry.shared.models.files import download_models, hash_model_files, resolve_model_folder
from llm_foundry.shared.models.names import check_pretrained, parse_hub_name
from llm_foundry.shared.models.tokenizer import load_tokenizer, reset_backend_options, serialize_backend
from llm_foundry.shared.serving.commands import LONGEST_USUAL_CONTEXT, plan_launch
from llm_foundry.shared.serving.options import KEY_VARIABLE, Sampling, ServerOptions
from llm_foundry.shared.serving.supervisor import OwnServer
from llm_foundry.shared.serving.transport import Endpoint, Transport
from llm_foundry.shared.utils.errors import UserError
from llm_foundry.shared.utils.files import digest, read_json
from llm_foundry.shared.utils.hashes import digest_files


def is_served_here(options: ServerOptions) -> bool:
    return not options.endpoint and options.backend != "litellm"


def identity(options: ServerOptions) -> dict[str, Any]:
    """Return the model's part of a fingerprint: a folder's content, or else a name."""
    model: object = options.model
    if is_served_here(options):
        if hub := parse_hub_name(options.model):
            check_pretrained(hub[0], "--model")
        else:
            model = hash_model_files(resolve_model_folder(options.model))
    tokenizer = options.tokenizer
    if tokenizer and Path(tokenizer).is_dir():
        return {"model": model, "tokenizer": hash_model_files(Path(tokenizer))} | options.settings()
    return {"model": model, "tokenizer": tokenizer} | options.settings()


def contents(options: ServerOptions, has_schema: bool) -> dict[str, str]:
    """Return what else changes the replies of a server of ours, for the job's `contents`."""
    found: dict[str, str] = {}
    if is_served_here(options):
        if options.trust_remote_code and not parse_hub_name(options.model):
            found["the model's code"] = digest_files(sorted(resolve_model_folder(options.model).glob("*.py")))
        if has_schema:  # without the parser, a schema forbids thinking
            found["--reasoning-parser"] = digest(options.reasoning_parser)
    return found


def download(options: ServerOptions) -> None:
    if is_served_here(options):
        download_models([options.model], options.trust_remote_code)
    if options.tokenizer and parse_hub_name(options.tokenizer):
        load_tokenizer(options.tokenizer)


@dataclass(frozen=True)
class Served:
    options: ServerOptions
    folder: Path | None
    context: int | None
    """The most tokens of a prompt and its reply, where that is known."""
    tokenizer: str | None
    """Serialised."""

    @classmethod
    def of(cls, options: ServerOptions, sampling: Sampling, commit: str | None = None) -> "Served":
        """`commit` stands in for the revision of a model on the Hub."""
        folder, context = None, options.max_model_len
        tokenizer = serialize_backend(load_tokenizer(options.tokenizer)) if options.tokenizer else None
        if is_served_here(options):
            name = f"{hub[0]}@{commit}" if commit and (hub := parse_hub_name(options.model)) else options.model
            folder = resolve_model_folder(name, with_code=options.trust_remote_code)
            context = context or _usual_context(folder)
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
        """Of a model on the Hub, whose cache names a folder by it."""
        return self.folder.name if self.folder and parse_hub_name(self.options.model) else None

    def transport(self, log_path: Path) -> Transport:
        options = self.options
        if self.folder:
            return OwnServer(plan_launch(options, self.folder, self.context), log_path, options.request_timeout)
        if options.backend == "litellm":
            from llm_foundry.shared.serving.providers import Provider

            return Provider(options.model, options.endpoint)
        assert options.endpoint
        return Endpoint(options.endpoint, options.model, os.environ.get(KEY_VARIABLE))


def _usual_context(folder: Path) -> int | None:
    if not (folder / "config.json").exists():
        raise UserError(f"--model {folder} holds no config.json. For a model on a running server, give --endpoint.")
    config = read_json(folder / "config.json")
    config = config.get("text_config") or config
    own = config.get("max_position_embeddings") or config.get("n_positions")
    return min(int(own), LONGEST_USUAL_CONTEXT) if own else None
