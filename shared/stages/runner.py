"""The life of a stage's output: do nothing if it is finished, continue if it was killed, refuse the rest.

A job's fingerprint covers its script, settings and inputs, but no path, time or number of tasks. It knows a
stage by its fingerprint and a large file by samples, so hashes of all their bytes are compared beside it. An
unfinished folder is continued if all that is done in it is also part of the new job. So correcting a flag
after an early error, or replacing the one damaged file that stopped a run, loses nothing.
"""

import json
import shutil
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from llm_foundry.shared.stages.lock import lock_output
from llm_foundry.shared.stages.manifest import (
    FORMAT_VERSION,
    MANIFEST,
    STATE_DIR,
    Manifest,
    check_files,
    check_sizes,
    describe_counts,
    find_manifest,
    hash_sources,
    library_versions,
    read_versioned,
    sizes_on_disk,
)
from llm_foundry.shared.stages.options import OutputOptions
from llm_foundry.shared.stages.output_dir import OutputDir
from llm_foundry.shared.stages.replaced import (
    REPLACED,
    discard_replaced,
    replaced_manifest,
    restore_replaced,
    set_aside,
)
from llm_foundry.shared.stages.status import ATTEMPT, begin_attempt, record_failure, refuse_if_jobs_queued
from llm_foundry.shared.utils.config import diff_settings
from llm_foundry.shared.utils.errors import StoppedEarly, UserError
from llm_foundry.shared.utils.files import digest, fsync, read_json, write_json
from llm_foundry.shared.utils.hashes import hash_files, read_cache, write_cache
from llm_foundry.shared.utils.logs import log, log_to_file, redact

if TYPE_CHECKING:
    from llm_foundry.shared.stages.remote import RemoteFolder

LOCK = f"{STATE_DIR}/lock"
_JOB = f"{STATE_DIR}/job.json"  # its format version is that of all the unfinished work
_EARLIER = f"{STATE_DIR}/earlier.json"  # the manifest of a finished output, while a job adds to it


class HandedToSlurm(StoppedEarly):
    """Other jobs have taken the work. `follow` is to be called once the folder is unlocked."""

    def __init__(self, follow: Callable[[], None]) -> None:
        super().__init__("Other jobs have taken the work.")
        self.follow = follow


@dataclass(frozen=True)
class StageJob:
    script: str
    settings: dict[str, Any]
    inputs: list[dict[str, Any]]
    """Each input's identity: a stage's fingerprint, or a raw file's name, size and hash."""
    reads: Sequence[Path] = ()
    """The inputs' local paths, which the output must not touch."""
    unit_keys: frozenset[str] = field(default_factory=frozenset)
    """Keys of the units of work that depend on their own input alone."""
    extends: str | None = None
    """The fingerprint of the finished output that this job adds to."""
    contents: Mapping[str, str] = field(default_factory=dict)
    """From what the fingerprint knows an input by, to a hash of all its bytes. With other bytes, it is another job."""
    readers: Mapping[str, Collection[str]] = field(default_factory=dict)
    """For the entries of `contents` that not all units depend on, the keys of those that do."""
    passed_over: Sequence[str] = ()
    """The files below the inputs that are not read."""

    def identity(self) -> dict[str, Any]:
        return {"script": self.script, "settings": self.settings, "inputs": self.inputs}

    @cached_property
    def fingerprint(self) -> str:
        return digest(self.identity())

    def changed_inputs(self, stored: Mapping[str, Any]) -> list[str]:
        """Return the entries of `contents` that had other bytes when a job or a manifest was stored."""
        if (before := stored.get("contents")) is None:
            before = self._first_seen(stored)
        return [name for name, content in self.contents.items() if before.get(name, content) != content]

    def _first_seen(self, stored: Mapping[str, Any]) -> dict[str, str]:
        """The first release stored no contents. Those found when its output is first recognised stand in."""
        before = read_cache("contents", stored) or (hash_sources(stored["sources"]) if "sources" in stored else {})
        if self.contents.keys() - before.keys() and stored.get("fingerprint") == self.fingerprint:
            write_cache("contents", stored, {**self.contents, **before})
        return before

    def made(self, manifest: Manifest) -> bool:
        """Tell whether a finished output is this job's."""
        return manifest["fingerprint"] == self.fingerprint and not self.changed_inputs(manifest)

    def includes(self, key: str, changed: Sequence[str]) -> bool:
        """Tell whether a finished unit of work is part of this job, given the inputs that have changed since."""
        if key == self.fingerprint:
            return not changed
        return key in self.unit_keys and not any(key in self.readers.get(name, [key]) for name in changed)

    def record(self) -> dict[str, Any]:
        return self.identity() | {"contents": dict(self.contents)}

    def print_plan(self, output: Path | str, action: str) -> None:
        print(redact(json.dumps({**self.identity(), "output": str(output), "action": action}, indent=2)))

    def manifest(self, command: str, seconds: float, entries: dict[str, Any]) -> Manifest:
        head = {"format_version": FORMAT_VERSION, "command": command, "fingerprint": self.fingerprint}
        if self.passed_over:
            entries = entries | {"passed_over": {"files": len(self.passed_over), "first": self.passed_over[:100]}}
        return head | {"seconds": round(seconds, 2), **entries, **self.record(), "versions": library_versions()}


def find_last_manifest(root: Path) -> Manifest | None:
    """Return the manifest that a job could extend, also while one is extending it."""
    return find_manifest(root) or (
        read_versioned(root / _EARLIER, FORMAT_VERSION) if (root / _EARLIER).exists() else None
    )


def find_stored_job(root: Path) -> dict[str, Any] | None:
    """Return the script, settings and inputs of what a folder holds, finished or not."""
    return find_manifest(root) or _unfinished_job(root) or find_last_manifest(root)


def _unfinished_job(root: Path) -> dict[str, Any] | None:
    return read_versioned(root / _JOB, FORMAT_VERSION) if (root / _JOB).exists() else None


def run_stage(job: StageJob, out: OutputOptions, work: Callable[[OutputDir], dict[str, Any]]) -> None:
    """Run `work` unless it is done. It returns the manifest's own entries, `counts` among them."""
    if not out.remote:
        _run_locally(job, out, work)
        return
    from llm_foundry.shared.stages.remote import RemoteFolder  # fsspec is no part of the trainer's core

    target = RemoteFolder(out.remote)
    published = _published(job, out, target)
    if out.dry_run:
        job.print_plan(out.remote, "nothing" if published else "overwrite" if target.finished()[0] else "run")
    elif published:
        log.info(f"{out.remote} is already finished: {describe_counts(published['counts'])}")
    else:
        target.check_writable()
        _run_locally(job, out, work)
        if find_manifest(out.output):
            _publish(job, out, target)


def _published(job: StageJob, out: OutputOptions, target: "RemoteFolder") -> Manifest | None:
    """Return the remote manifest if this job is finished there. Refuse another's, unless it may be replaced."""
    published, sizes = target.finished()
    try:
        if published and not job.made(published):
            raise conflict_error(job, published, target.url, "results")
        if published:
            check_sizes(published, {name: sizes.get(name) for name in published["files"]}, target.url)
    except UserError:
        if not out.overwrite:
            raise
        return None
    return published


def _publish(job: StageJob, out: OutputOptions, target: "RemoteFolder") -> None:
    """Look at both folders again, since another job may have changed them while this one worked."""
    root = out.output
    with lock_output(root / LOCK, root):
        if (manifest := find_manifest(root)) is None or not job.made(manifest):
            raise UserError(f"Another job has begun to replace {target.url}. Wait for it, or stop it.")
        with target.claimed(root):
            if not _published(job, out, target):
                target.publish(root, manifest)
        shutil.rmtree(root, ignore_errors=True)  # only now, since it holds the claim's name


def _run_locally(job: StageJob, out: OutputOptions, work: Callable[[OutputDir], dict[str, Any]]) -> None:
    root = out.output
    _check_place(job, root)
    action = _decide(job, out)
    if out.dry_run:
        job.print_plan(root, action)
        return
    if action != "nothing":
        try:
            if _run_alone(job, out, work):
                return
        except HandedToSlurm as handover:
            handover.follow()
            if manifest := find_manifest(root):
                log.info(f"Finished {root}: {describe_counts(manifest['counts'])}")
            return
    if OutputDir(root).work.exists():  # from a job that was killed as it finished
        clean_up_finished(root, lambda _: _tidy(OutputDir(root)))
    if (manifest := find_manifest(root)) is None:
        raise UserError(f"Another job has begun to replace {root}. Wait for it, or stop it.")
    log.info(f"{root} is already finished: {describe_counts(manifest['counts'])}")


def clean_up_finished(root: Path, tidy: Callable[[Manifest], None]) -> None:
    """Call `tidy` under the lock, unless a new job has taken the folder: the files would then be that job's."""
    with suppress(UserError, OSError), lock_output(root / LOCK, root):
        if manifest := find_manifest(root):
            tidy(manifest)


def _run_alone(job: StageJob, out: OutputOptions, work: Callable[[OutputDir], dict[str, Any]]) -> bool:
    """Lock the folder, and tell whether there was still work to do in it."""
    root = out.output
    (root / STATE_DIR).mkdir(parents=True, exist_ok=True)
    with lock_output(root / LOCK, root):
        refuse_if_jobs_queued(root)
        action = _decide(job, out)  # another job may have run since the first look
        if action == "restore" and replaced_manifest(root):
            restore_replaced(root)
            (root / ATTEMPT).unlink(missing_ok=True)
            log.info(f"Dropped the unfinished job that was replacing {root}.")
        elif action == "restore":
            _open(job, root, overwrite=False)
            (root / _EARLIER).replace(root / MANIFEST)
            log.info(f"Dropped an unfinished addition to {root}.")
        elif action != "nothing":
            _run(job, out, work, overwrite=action == "overwrite")
    return action in ("run", "overwrite")


def _check_place(job: StageJob, root: Path) -> None:
    if root.exists() and not root.is_dir():
        raise UserError(f"--output {root} is a file. It must be a folder.")
    manifest = find_manifest(root)
    if (root / MANIFEST).exists() and (manifest is None or "settings" not in manifest):
        what = "belongs to half of a split" if manifest else "is damaged or not this project's"
        raise UserError(f"{root / MANIFEST} {what}. Move it, or change --output.")
    ours = {*OutputDir(root).list_owned(), *(manifest["files"] if manifest else ())}
    taken = {"", "data", "rejected", *(name.split("/")[0] for name in ours)}
    real_root = root.resolve()
    for path in job.reads:
        if (real := path.resolve()).is_relative_to(real_root) and "".join(
            real.relative_to(real_root).parts[:1]
        ) in taken:
            raise UserError(f"--output {root} would change the input {path}. Choose another folder.")


def _decide(job: StageJob, out: OutputOptions) -> str:
    """Return "nothing", "restore", "run" or "overwrite", or refuse."""
    root = out.output
    manifest = find_manifest(root)
    earlier = manifest or find_last_manifest(root)
    begun = None if manifest else _unfinished_job(root)  # a later format is refused whatever --overwrite says
    try:
        if earlier is None:
            return _decide_unfinished(job, out, begun)
        if job.made(earlier) and (manifest or out.append or not job.extends):
            check_sizes(earlier, sizes_on_disk(root, earlier["files"]), root)
            if out.overwrite:  # which is the way to make a damaged output again
                check_files(earlier, root, earlier["files"])
            return "nothing" if manifest else "restore"
        if earlier["fingerprint"] != job.extends:
            raise conflict_error(job, earlier, root, "results" if manifest else "an unfinished addition to results")
        if out.append:
            check_files(earlier, root, earlier["files"])  # or the new manifest would vouch for a damaged file
    except UserError:
        if out.overwrite:
            return "overwrite"
        raise
    return "run"


def _decide_unfinished(job: StageJob, out: OutputOptions, begun: dict[str, Any] | None) -> str:
    root = out.output
    changed = job.changed_inputs(begun) if begun else []
    is_other = any(done["files"] and not job.includes(done["key"], changed) for done in OutputDir(root).markers())
    is_begun = begun and not changed and digest({key: begun[key] for key in job.identity()}) == job.fingerprint
    # A job that has begun to replace its own output found that damaged.
    if (
        (replaced := replaced_manifest(root))
        and job.made(replaced)
        and not is_begun
        and (out.overwrite or not is_other)
    ):
        return "restore"
    if is_other:
        raise conflict_error(job, read_json(root / _JOB), root, "unfinished work")
    if replaced and not out.overwrite and not (begun and digest(begun["settings"]) == digest(job.settings)):
        raise conflict_error(job, replaced, root, "results")
    return "run"


def conflict_error(job: StageJob, stored: dict[str, Any], root: Path | str, what: str) -> UserError:
    if stored["script"] != job.script:
        changes = [f"it was made by {stored['script']}"]
    else:
        changes = diff_settings(stored["settings"], job.settings)
        if stored["inputs"] != job.inputs:
            old, new = ({json.dumps(item): item for item in side} for side in (stored["inputs"], job.inputs))
            names = sorted({(old | new)[key].get("name") or "a stage" for key in old.keys() ^ new.keys()})
            changes.append(f"inputs differ: {', '.join(names[:5]) or 'their order'}")
        elif changed := job.changed_inputs(stored):
            changes.append(f"inputs differ: the content of {', '.join(name.split(':')[0] for name in changed[:5])}")
    return UserError(
        f"{root} holds {what} of another job ({'; '.join(changes)}). "
        "Choose another --output, or replace it with --overwrite."
    )


def _run(job: StageJob, out: OutputOptions, work: Callable[[OutputDir], dict[str, Any]], overwrite: bool) -> None:
    started, is_new = time.monotonic(), not (out.output / _JOB).exists()
    folder = _open(job, out.output, overwrite)
    begin_attempt(out.output, out.command)
    try:
        with log_to_file(folder.reserve("logs/stage.log")):
            log.debug(out.command or job.script)
            entries = work(folder)
            _finish(folder, job.manifest(out.command, time.monotonic() - started, entries))
            log.info(f"Finished {out.output}: {describe_counts(entries['counts'])}")
    except StoppedEarly:
        raise
    except Exception as error:
        record_failure(out.output, error)
        # A mistake before any work must not leave a user's own folder marked as an unfinished stage.
        untouched = not find_last_manifest(out.output) and not any(done["files"] for done in folder.markers())
        if replaced_manifest(out.output):
            if untouched and isinstance(error, UserError):
                restore_replaced(out.output)
                (out.output / ATTEMPT).unlink(missing_ok=True)
            else:
                log.info(f"The earlier output is in {out.output / REPLACED}. Its command with --overwrite restores it.")
        elif is_new and untouched and isinstance(error, UserError):
            folder.abandon()
        raise


def _open(job: StageJob, root: Path, overwrite: bool) -> OutputDir:
    """Bring the folder to where only this job's finished work is in it. A kill at any line is safe."""
    folder = OutputDir(root)
    if manifest := find_manifest(root):
        _tidy(folder)
        folder.prepare()
        folder.own([*manifest["files"], *manifest["logs"]])  # a copy of the folder may lack the ledger
        (root / MANIFEST).replace(root / _EARLIER)
    changed = job.changed_inputs(begun) if (begun := _unfinished_job(root)) else []
    if changed:
        folder.forget_unless(lambda key: job.includes(key, changed))
    if overwrite or (changed and not folder.markers()):  # other files in it may be named by the fingerprint
        folder.clear_work()
    if overwrite or replaced_manifest(root):
        set_aside(root, root / _EARLIER)
    folder.prepare()
    keep = {name for marker in folder.markers() if job.includes(marker["key"], []) for name in marker["files"]}
    if earlier := find_last_manifest(root):
        keep.update(earlier["files"])
    if not overwrite:
        keep.update(name for name in folder.list_owned() if name.startswith("logs/"))
    folder.remove_except(keep)
    write_json(root / _JOB, {"format_version": FORMAT_VERSION} | job.record(), folder.work)
    return folder


def _finish(folder: OutputDir, manifest: Manifest) -> None:
    root = folder.root
    # Shorter names first, so that unit 100000 follows unit 99999.
    names = sorted((name for name in folder.list_owned() if (root / name).exists()), key=lambda n: (len(n), n))
    folder.remove_except(set(names))
    for parent in {(root / name).parent for name in names}:
        fsync(parent)
    if (earlier := find_last_manifest(root)) and earlier["fingerprint"] != manifest["fingerprint"]:
        manifest["extends"] = [*earlier.get("extends", []), earlier["fingerprint"]]
    manifest["files"] = sizes_on_disk(root, (name for name in names if not name.startswith("logs/")))
    manifest["checksums"] = hash_files(root, manifest["files"])
    manifest["logs"] = [name for name in names if name.startswith("logs/")]
    write_json(root / MANIFEST, manifest, folder.work)
    fsync(root)
    for name in (_EARLIER, ATTEMPT):
        (root / name).unlink(missing_ok=True)
    _tidy(folder)


def _tidy(folder: OutputDir) -> None:
    """Remove what a finished output no longer needs. The work goes last, since it is the sign that this is due."""
    discard_replaced(folder.root)
    folder.clear_work()
