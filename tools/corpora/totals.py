"""The tokens that the manifests in a tree of folders record."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from llm_foundry.shared.errors import UserError
from llm_foundry.shared.manifest import STATE, Manifest, find_manifest, sizes_on_disk
from llm_foundry.shared.tables import aligned

_HOLD_TOKENS = ("records", "counts", "tokens", "documents", "packed")


def roll_up(roots: Sequence[str]) -> str:
    """Each script gets totals of its own, since a store, its split and their packed rows are the same tokens."""
    rows: list[list[Any]] = []
    totals: dict[tuple[str, str], int] = {}
    seen: dict[str, Path] = {}
    for folder, manifest in (stage for root in roots for stage in _stages(_folder(root))):
        if manifest is None:
            rows.append([str(folder), "", "", None, "unfinished"])
        elif manifest["kind"] in _HOLD_TOKENS:
            group, tokens = (Path(manifest["script"]).stem, _tokenizer(manifest)), manifest["counts"].get("tokens")
            if tokens is None:
                note = "made without --tokenizer"
            elif sizes_on_disk(folder, manifest["files"]) != manifest["files"]:
                note = "its files are missing or changed, so not added"
            elif (fingerprint := manifest["fingerprint"]) in seen:
                note = f"the same as {seen[fingerprint]}, so not added"
            else:
                note, seen[fingerprint], totals[group] = "", folder, totals.get(group, 0) + tokens
            rows.append([str(folder), *group, tokens, note])
    if not totals:
        raise UserError(f"No finished stage in {', '.join(roots)} has counted its tokens. Give --tokenizer to count.")
    rows += [["total", *group, tokens, ""] for group, tokens in totals.items()]
    return aligned([["folder", "made by", "tokenizer", "tokens", ""], *rows])


def _folder(name: str) -> Path:
    if not (path := Path(name).expanduser()).is_dir():
        raise UserError(f"{name} is no folder of stages. To count a text's tokens, give --tokenizer.")
    return path


def _stages(root: Path) -> Iterator[tuple[Path, Manifest | None]]:
    visited: set[str] = set()
    for place, below, _ in os.walk(root, followlinks=True):
        folder, manifest = Path(place), find_manifest(Path(place))
        is_stage, is_new = manifest is not None or STATE in below, os.path.realpath(place) not in visited
        visited.add(os.path.realpath(place))
        if is_stage and is_new:
            yield folder, manifest
        descends = is_new and (not is_stage or (manifest is not None and manifest["kind"] == "split"))
        below[:] = sorted(name for name in below if descends and not name.startswith("."))


def _tokenizer(manifest: Manifest) -> str:
    """Return the start of its hash. Stages of records know it by another hash than token stores do."""
    return str(manifest.get("tokenizer", {}).get("hash") or manifest["settings"].get("tokenizer") or "")[:8]
