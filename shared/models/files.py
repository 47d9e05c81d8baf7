"""Finding a model's files, and telling whether two folders hold the same model."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from llm_foundry.shared.models.checkpoints import RECORD
from llm_foundry.shared.models.names import check_pretrained, parse_hub_name
from llm_foundry.shared.models.new_tokens import NEW_TOKENS
from llm_foundry.shared.stages.manifest import MANIFEST
from llm_foundry.shared.utils.errors import FoundryError, UserError, first_line
from llm_foundry.shared.utils.files import read_json
from llm_foundry.shared.utils.hashes import hash_file
from llm_foundry.shared.utils.hub_limits import wait_out_rate_limits

WEIGHT_PATTERNS = ("model*.safetensors", "pytorch_model*.bin")
_MODEL_FILES = ["*.safetensors", "*.json", "*.txt", "*.model", "*.tiktoken", "*.jinja"]
_EXPORTED_FILES = ("*.safetensors*", "*config.json", "tokenizer*", "*.jinja", "metrics.jsonl", NEW_TOKENS)


def download_models(names: Iterable[str], with_code: bool = False) -> None:
    """Download Hub models for --download-only. Folders are skipped: an earlier step may have yet to write them."""
    for name in filter(parse_hub_name, names):
        resolve_model_folder(name, "The model", with_code)


def resolve_model_folder(name: str, flag: str = "--model", with_code: bool = False) -> Path:
    """Return a local model's folder, or download a Hub model's."""
    if not parse_hub_name(name):
        check_pretrained(name := os.path.expanduser(name), flag)
        return Path(name).absolute()
    repository, revision = check_pretrained(name, flag)
    from huggingface_hub import snapshot_download

    def download(*more: str) -> Path:
        patterns = [*_MODEL_FILES, *more, *["*.py"] * with_code]
        return Path(snapshot_download(repository, revision=revision, allow_patterns=patterns))

    wait_out_rate_limits()
    try:
        folder = download()
        # Where there are both, the second kind holds the same weights again.
        return folder if any(folder.glob("*.safetensors")) else download("pytorch_model*.bin")
    except FoundryError:
        raise
    except Exception as error:  # the Hub's client has many kinds
        raise UserError(f"{flag} {name} is no folder, nor a model on the Hub: {first_line(error)}.") from None


def resolve_revision(name: str, flag: str = "--model", with_code: bool = False) -> str:
    """Return a name that any library can load: OWNER/NAME@REVISION becomes the folder of that revision."""
    return str(resolve_model_folder(name, flag, with_code)) if (hub := parse_hub_name(name)) and hub[1] else name


def list_exported_files(folder: Path) -> dict[str, Path]:
    """Return an exported model's files: neither the trainer's state nor a user's own."""
    paths = sorted(path for pattern in _EXPORTED_FILES for path in folder.glob(pattern))
    return {path.name: path for path in paths}


def get_stop_ids(name: str, config: Any, tokenizer: Any) -> list[int]:
    """Return the tokens that end a model's answer: those of its generation settings or else its config, and EOS."""
    from transformers import GenerationConfig

    try:
        ids = GenerationConfig.from_pretrained(name).eos_token_id
    except OSError:
        ids = getattr(config.get_text_config(), "eos_token_id", None)
    ids = [*(ids if isinstance(ids, list) else [ids]), tokenizer.eos_token_id]
    return [each for each in dict.fromkeys(ids) if each is not None]


def hash_model_files(folder: Path, with_code: bool = False) -> dict[str, str]:
    """Return the hash of each file of a model or a checkpoint: its weights, its configs and its tokenizer."""
    patterns = (*_MODEL_FILES, "*.bin", "state/*.distcp", *["*.py"] * with_code)
    files = {path.relative_to(folder).as_posix(): path for pattern in patterns for path in folder.glob(pattern)}
    # A checkpoint's state is large, and is held to these checksums whenever it is read.
    known = read_json(folder / RECORD).get("checksums", {}) if files.pop(RECORD, None) else {}
    known = {name: checksum for name, checksum in known.items() if name.startswith("state/")}
    return {name: known.get(name) or hash_file(path) for name, path in sorted(files.items()) if name != MANIFEST}
