"""Legacy identities: the hashes by which the first release recorded a model, so that its outputs still match.

Each of its scripts hashed another choice of a model's files. New outputs record `hash_model_files`.
"""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from llm_foundry.shared.models.checkpoints import RECORD
from llm_foundry.shared.models.files import WEIGHT_PATTERNS, hash_model_files
from llm_foundry.shared.stages.manifest import MANIFEST
from llm_foundry.shared.utils.files import digest, identify_file, read_json
from llm_foundry.shared.utils.hashes import digest_files, hash_file


def identify_model(folder: Path, record: Any, with_code: bool = False) -> Any:
    """Return `hash_model_files`, unless `record`, which is any stored JSON, holds a legacy identity of the model."""
    identity, text = hash_model_files(folder, with_code), json.dumps(record, sort_keys=True)
    if not record or digest(identity) in text or json.dumps(identity, sort_keys=True) in text:
        return identity
    return next((name for name in iter_legacy_identities(folder) if name and json.dumps(name) in text), identity)


def hash_model(folder: Path, record: Any, with_code: bool = False) -> str:
    """Return `identify_model` as one hash."""
    found = identify_model(folder, record, with_code)
    return found if isinstance(found, str) else digest(found)


def iter_legacy_identities(folder: Path) -> Iterator[Any]:
    def files(*patterns: str) -> list[Path]:
        found = (path for pattern in patterns for path in sorted(folder.glob(pattern)))
        return [path for path in found if path.name not in (MANIFEST, RECORD)]

    state = [identify_file(path) for path in files("state/*.distcp")]
    texts = files("*.json", "*.jinja", "*.model", "*.tiktoken", "*.txt", "*.py")
    yield [identify_file(path) for path in _shards(folder)]  # pretraining
    yield digest([hash_file(path) for path in files(*WEIGHT_PATTERNS, "config.json")])  # post-training
    copied = files(*WEIGHT_PATTERNS, "*.json", "*.jinja", "*.model", "merges.txt", "vocab.txt")
    yield digest([digest_files({*copied, *_shards(folder)}), state])  # merges and edits
    yield digest_files([*files(*WEIGHT_PATTERNS), *texts])  # evaluation
    if (folder / RECORD).is_file():  # evaluation of a checkpoint
        stored = read_json(folder / RECORD)
        yield digest([state, stored.get("run"), stored.get("progress", {}).get("step"), digest_files(texts)])


def _shards(folder: Path) -> list[Path]:
    index = folder / "model.safetensors.index.json"
    names = sorted(set(read_json(index)["weight_map"].values())) if index.is_file() else ["model.safetensors"]
    return [folder / name for name in names if (folder / name).is_file()]
