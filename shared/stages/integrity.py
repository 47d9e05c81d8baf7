"""Checks that a stage's files still have the sizes and checksums that its manifest records."""

from collections.abc import Collection, Iterable, Mapping
from pathlib import Path

from llm_foundry.shared.stages.manifest import Manifest
from llm_foundry.shared.utils.errors import UserError
from llm_foundry.shared.utils.hashes import hash_files


def check_sizes(manifest: Manifest, sizes: Mapping[str, int | None], folder: object) -> None:
    """Refuse files that are not as the stage left them. `sizes` has None for a missing file."""
    for name, size in sizes.items():
        if size != (written := manifest["files"][name]):
            state = "is missing" if size is None else f"has {size:,} bytes where {written:,} were written"
            raise UserError(f"{folder}/{name} {state}. Restore it, or run {manifest['script']} again with --overwrite.")


def check_hashes(manifest: Manifest, hashes: Mapping[str, str], folder: object) -> None:
    """Refuse files whose bytes are not those that the stage wrote. The first release stored no checksums."""
    for name, found in hashes.items():
        if manifest.get("checksums", {}).get(name, found) != found:
            raise UserError(
                f"{folder}/{name} is damaged or was edited: its checksum is not the one that was written. "
                f"Restore it, or run {manifest['script']} again with --overwrite."
            )


def check_files(manifest: Manifest, folder: Path, names: Collection[str]) -> None:
    """Refuse files of a local stage whose sizes or bytes are not those that it wrote."""
    check_sizes(manifest, stat_sizes(folder, names), folder)
    check_hashes(manifest, hash_files(folder, manifest.get("checksums", {}).keys() & names), folder)


def stat_sizes(folder: Path, names: Iterable[str]) -> dict[str, int | None]:
    return {name: (folder / name).stat().st_size if (folder / name).is_file() else None for name in names}
