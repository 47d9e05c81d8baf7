"""The names under which the first release recorded a model, so that its outputs are still recognised.

Each of its scripts hashed another choice of a model's files. New outputs record `model_identity`.
"""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from llm_foundry.shared.models.checkpoints import RECORD
from llm_foundry.shared.models.files import WEIGHTS, model_identity
from llm_foundry.shared.stages.manifest import MANIFEST
from llm_foundry.shared.utils.files import digest, identify_file, read_json
from llm_foundry.shared.utils.hashes import digest_files, hash_file


def model_as_recorded(folder: Path, record: Any, with_code: bool = False) -> Any:
    """Return `model_identity`, unless `record`, which is any stored JSON, knows this model by an earlier name."""
    identity, text = model_identity(folder, with_code), json.dumps(record, sort_keys=True)
    if not record or digest(identity) in text or json.dumps(identity, sort_keys=True) in text:
        return identity
    return next((name for name in earlier_names(folder) if name and json.dumps(name) in text), identity)


def model_hash(folder: Path, record: Any, with_code: bool = False) -> str:
    """Return `model_as_recorded` as one hash."""
    found = model_as_recorded(folder, record, with_code)
    return found if isinstance(found, str) else digest(found)


def earlier_names(folder: Path) -> Iterator[Any]:
    def files(*patterns: str) -> list[Path]:
        found = (path for pattern in patterns for path in sorted(folder.glob(pattern)))
        return [path for path in found if path.name not in (MANIFEST, RECORD)]

    state = [identify_file(path) for path in files("state/*.distcp")]
    texts = files("*.json", "*.jinja", "*.model", "*.tiktoken", "*.txt", "*.py")
    yield [identify_file(path) for path in _shards(folder)]  # pretraining
    yield digest([hash_file(path) for path in files(*WEIGHTS, "config.json")])  # post-training
    copied = files(*WEIGHTS, "*.json", "*.jinja", "*.model", "merges.txt", "vocab.txt")
    yield digest([digest_files({*copied, *_shards(folder)}), state])  # merges and edits
    yield digest_files([*files(*WEIGHTS), *texts])  # evaluation
    if (folder / RECORD).is_file():  # evaluation of a checkpoint
        stored = read_json(folder / RECORD)
        yield digest([state, stored.get("run"), stored.get("progress", {}).get("step"), digest_files(texts)])


def _shards(folder: Path) -> list[Path]:
    index = folder / "model.safetensors.index.json"
    names = sorted(set(read_json(index)["weight_map"].values())) if index.is_file() else ["model.safetensors"]
    return [folder / name for name in names if (folder / name).is_file()]
