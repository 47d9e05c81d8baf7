"""A stage whose output is one file. Its manifest lies hidden beside it, as `.NAME.manifest.json`."""

import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, BinaryIO

from llm_foundry.shared.stages.dry_run import Action, DryRunExit
from llm_foundry.shared.stages.fingerprint import StageJob, conflict_error
from llm_foundry.shared.stages.lock import lock_output
from llm_foundry.shared.stages.manifest import Manifest, describe_counts, parse_manifest
from llm_foundry.shared.stages.options import OutputOptions
from llm_foundry.shared.utils.errors import UserError
from llm_foundry.shared.utils.files import fsync, identify_file, read_json, write_json
from llm_foundry.shared.utils.hashes import compute_checksum, hash_file
from llm_foundry.shared.utils.logs import log


def run_file_stage(job: StageJob, out: OutputOptions, work: Callable[[BinaryIO], dict[str, Any]]) -> None:
    """Write the file with `work`, unless it is there already. A killed run starts again."""
    path = out.output
    ends = ("manifest.json", "partial", "lock")
    manifest_path, partial, lock = (path.with_name(f".{path.name}.{end}") for end in ends)
    if out.dry_run:
        raise DryRunExit(job.dry_run_result(path, _decide(job, out, manifest_path)))
    if _decide(job, out, manifest_path) is not Action.NOTHING:
        path.parent.mkdir(parents=True, exist_ok=True)
        with lock_output(lock, path):
            try:
                if _decide(job, out, manifest_path) is not Action.NOTHING:  # another job may have run meanwhile
                    _write(job, out, work, partial, manifest_path)
                    return
            finally:
                partial.unlink(missing_ok=True)
                lock.unlink()
    log.info(f"{path} is already finished: {describe_counts(read_json(manifest_path)['counts'])}")


def _decide(job: StageJob, out: OutputOptions, manifest_path: Path) -> Action:
    if (old := _manifest_of(out.output, manifest_path)) is None:
        return Action.RUN
    if job.matches(old):
        return Action.NOTHING
    if not out.overwrite:
        raise conflict_error(job, old, out.output, "results")
    return Action.OVERWRITE


def _write(
    job: StageJob, out: OutputOptions, work: Callable[[BinaryIO], dict[str, Any]], partial: Path, manifest_path: Path
) -> None:
    path, started = out.output, time.monotonic()
    with partial.open("wb") as file:
        entries = work(file)
    fsync(partial)
    # In this order, a file at `path` always has the manifest that describes it.
    if _manifest_of(path, manifest_path):
        path.unlink()
    manifest = job.manifest(out.command, time.monotonic() - started, entries)
    write_json(manifest_path, manifest | {"file": identify_file(partial), "checksum": compute_checksum(partial)})
    partial.replace(path)
    log.info(f"Finished {path}: {describe_counts(entries['counts'])}")


def is_as_written(path: Path, manifest: Manifest) -> bool:
    if "checksum" in manifest:
        return manifest["checksum"] == hash_file(path)
    return manifest["file"] == identify_file(path)  # the first release stored only this


def _manifest_of(path: Path, manifest_path: Path) -> Manifest | None:
    """Return None if nothing is at `path`, and refuse a file that is not as this project wrote it."""
    if not os.path.lexists(path):
        return None
    if path.is_file() and manifest_path.is_file():
        manifest = parse_manifest(manifest_path.read_bytes(), str(manifest_path))
        if manifest and is_as_written(path, manifest):
            return manifest
    raise UserError(f"{path} is in the way, and this project did not write it. Move it, or change --output.")
