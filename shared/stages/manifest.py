"""`manifest.json`: the record of a finished stage, and the only sign that it is finished.

MinHash's `signatures/UNIT-RUN.npy` has the shape (buckets, documents), and is sorted within each bucket. An entry is a
128-bit hash of the bucket's minima and the language, then the document's position in its unit as int64. The manifest's
`signatures` has `format_version` (2), `settings`, and for each unit its `runs`, its number of documents and a checksum
of their texts. Where documents stand for several, the unit's `copies` holds int64 pairs of a position and its count.

exact.py's `hashes/UNIT-RUN.npy` is sorted by hash. An entry is a 128-bit hash, then the document's position in the run
and its count as int64. The manifest's `hashes` has `format_version`, the runs of `joined` outputs, and for each unit
its `runs` and the sum of its kept documents' counts. `only_source` names the records' source if another is appended.
"""

import json
from collections import Counter
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, TypedDict, cast

from llm_foundry.shared.stages.versions import FORMAT_VERSION, check_version
from llm_foundry.shared.utils.errors import UserError
from llm_foundry.shared.utils.files import digest

MANIFEST = "manifest.json"
STATE_DIR = ".foundry"  # the folder in which a stage keeps its lock, its ledger and its unfinished work
SOURCES = "the files of --input"  # a stored key of `contents`, so its words must stay


class Manifest(TypedDict, total=False):
    """The entries of `manifest.json` that code reads. Every stage's has the first six. docs/outputs.md says more."""

    format_version: int
    script: str
    fingerprint: str
    kind: str
    counts: dict[str, Any]
    files: dict[str, int]
    command: str
    seconds: float
    settings: dict[str, Any]
    inputs: list[dict[str, Any]]
    contents: dict[str, str]
    versions: dict[str, str]
    checksums: dict[str, str]
    logs: list[str]
    extends: list[str]
    # Of a stage that reads records
    sources: list[dict[str, Any]]
    units: int
    passed_over: dict[str, Any]
    signatures: dict[str, Any]
    hashes: dict[str, Any]
    only_source: str
    # Of a stage whose output is one file
    file: str
    checksum: str
    figures: dict[str, dict[str, float]]
    # Of token stores and their indexes
    tokenizer: dict[str, Any]
    token_bytes: int
    seq_len: int | None
    stores: list[dict[str, Any]]
    split: str
    fill: float
    first_documents: int
    draws: dict[str, Any]
    score_keys: list[str]
    most_repeats: int
    # Of tokenizers and models
    vocab_size: int
    results: list[dict[str, Any]]
    savings: list[dict[str, Any]]
    split_pattern: dict[str, Any]
    step: int
    run: str
    energy_kwh: float
    emissions_kg: float
    base_models: list[Any]
    stretches: list[dict[str, Any]]
    mixture: list[dict[str, Any]]


def parse_manifest(content: bytes, origin: str) -> Manifest | None:
    """Return the manifest, or None for some other program's file of the same name."""
    try:
        manifest = json.loads(content)
    except ValueError:
        return None
    if not (isinstance(manifest, dict) and {"format_version", "fingerprint"} <= manifest.keys()):
        return None
    check_version(manifest, FORMAT_VERSION, origin)
    return cast(Manifest, manifest)


def find_manifest(folder: Path) -> Manifest | None:
    path = folder / MANIFEST
    return parse_manifest(path.read_bytes(), str(path)) if path.is_file() else None


def unfinished_error(folder: object) -> UserError:
    return UserError(f"{folder} is unfinished: it has no valid {MANIFEST}. Run the command that makes it again.")


def hash_stage(manifest: Manifest) -> dict[str, str]:
    """Return the entry of `StageJob.contents` for a stage that is read. A stage made again may hold other bytes."""
    checksums = manifest.get("checksums")
    return {manifest["fingerprint"]: digest(checksums)} if checksums else {}


def hash_sources(sources: Iterable[Mapping[str, Any]]) -> dict[str, str]:
    """Return the entry of `StageJob.contents` for the files of --input, given a manifest's `sources`."""
    return {SOURCES: digest(sorted({(source["size"], source["hash"]) for source in sources}))}


def add_counts(many: Iterable[Mapping[str, Any]]) -> dict[str, Any]:
    """Sum `counts` objects: their numbers, and their tables of numbers such as the rejections by reason."""
    totals: Counter[str] = Counter(read=0, written=0)
    tables: dict[str, Counter[str]] = {"rejected": Counter()}
    for counts in many:
        for name, value in counts.items():
            if isinstance(value, Mapping):
                tables.setdefault(name, Counter()).update(value)
            else:
                totals[name] += value
    return {**totals, **{name: dict(sorted(table.items())) for name, table in sorted(tables.items())}}


def describe_counts(counts: Mapping[str, Any]) -> str:
    parts = [f"{name} {value:,}" for name, value in counts.items() if not isinstance(value, Mapping)]
    if rejected := Counter(counts.get("rejected", {})):
        reasons = ", ".join(f"{reason} {count:,}" for reason, count in rejected.most_common())
        parts.append(f"rejected {rejected.total():,} ({reasons})")
    return ", ".join(parts)
