"""Runs a stage: lock its output folder, do the work that is missing, and write the manifest last.

A kill at any line is safe, and the same command continues. `decision` says what there is to do.

A stage that does not read records calls `run_stage` itself. Under --dry-run that raises `DryRunExit`, whose result
`@script` prints and a recipe reads.
"""

import shutil
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from llm_foundry.shared.stages import decision, replaced
from llm_foundry.shared.stages.decision import EARLIER_MANIFEST, JOB_FILE, find_last_manifest
from llm_foundry.shared.stages.dry_run import Action, DryRunExit
from llm_foundry.shared.stages.fingerprint import StageJob, conflict_error
from llm_foundry.shared.stages.integrity import check_sizes
from llm_foundry.shared.stages.lock import LOCK, lock_output
from llm_foundry.shared.stages.manifest import MANIFEST, STATE_DIR, Manifest, describe_counts, find_manifest
from llm_foundry.shared.stages.options import OutputOptions
from llm_foundry.shared.stages.output_dir import OutputDir
from llm_foundry.shared.stages.status import ATTEMPT, begin_attempt, record_failure, refuse_if_jobs_queued
from llm_foundry.shared.stages.versions import FORMAT_VERSION
from llm_foundry.shared.utils.errors import StoppedEarly, UserError
from llm_foundry.shared.utils.files import fsync, write_json
from llm_foundry.shared.utils.hashes import hash_files
from llm_foundry.shared.utils.logs import log, log_to_file

if TYPE_CHECKING:
    from llm_foundry.shared.stages.remote import RemoteFolder

StageWork = Callable[[OutputDir], dict[str, Any]]
"""Writes a stage's files, and returns its own entries of the manifest, `kind` and `counts` among them."""


class HandedToSlurm(StoppedEarly):
    """Slurm jobs have taken the work. `follow` is to be called once the folder is unlocked."""

    def __init__(self, follow: Callable[[], None]) -> None:
        super().__init__("Other jobs have taken the work.")
        self.follow = follow


def run_stage(job: StageJob, out: OutputOptions, work: StageWork) -> None:
    """Run `work`, unless the output is this job's and finished."""
    runner = StageRunner(job, out, work)
    if out.remote:
        runner.run_and_upload(out.open_remote())
    else:
        runner.run()


@dataclass(frozen=True)
class StageRunner:
    """One run of a job in its output folder."""

    job: StageJob
    out: OutputOptions
    work: StageWork

    @property
    def root(self) -> Path:
        return self.out.output

    def run(self) -> None:
        root = self.root
        decision.check_output_path(self.job, root)
        action = decision.decide(self.job, self.out)
        if self.out.dry_run:
            raise DryRunExit(self.job.dry_run_result(root, action))
        try:
            if action is not Action.NOTHING and self._run_under_lock() in (Action.RUN, Action.OVERWRITE):
                return
        except HandedToSlurm as handover:
            handover.follow()
            if manifest := find_manifest(root):
                log.info(f"Finished {root}: {describe_counts(manifest['counts'])}")
            return
        if OutputDir(root).work.exists():  # from a job that was killed as it finished
            clean_up_finished(root, lambda _: _clean_up(OutputDir(root)))
        if (manifest := find_manifest(root)) is None:
            raise UserError(f"Another job has begun to replace {root}. Wait for it, or stop it.")
        log.info(f"{root} is already finished: {describe_counts(manifest['counts'])}")

    def _run_under_lock(self) -> Action:
        root = self.root
        (root / STATE_DIR).mkdir(parents=True, exist_ok=True)
        with lock_output(root / LOCK, root):
            refuse_if_jobs_queued(root)
            action = decision.decide(self.job, self.out)  # another job may have run since the first look
            if action is Action.RESTORE and replaced.find_replaced(root):
                replaced.restore_replaced(root)
                (root / ATTEMPT).unlink(missing_ok=True)
                log.info(f"Dropped the unfinished job that was replacing {root}.")
            elif action is Action.RESTORE:
                _prepare_folder(self.job, root, overwrite=False)
                (root / EARLIER_MANIFEST).replace(root / MANIFEST)
                log.info(f"Dropped an unfinished addition to {root}.")
            elif action is not Action.NOTHING:
                self._work(overwrite=action is Action.OVERWRITE)
        return action

    def _work(self, overwrite: bool) -> None:
        root, command = self.root, self.out.command
        started, is_new = time.monotonic(), not (root / JOB_FILE).exists()
        folder = _prepare_folder(self.job, root, overwrite)
        begin_attempt(root, command)
        try:
            with log_to_file(folder.reserve("logs/stage.log")):
                log.debug(command or self.job.script)
                entries = self.work(folder)
                _finish(folder, self.job.manifest(command, time.monotonic() - started, entries))
                log.info(f"Finished {root}: {describe_counts(entries['counts'])}")
        except StoppedEarly:
            raise
        except Exception as error:
            record_failure(root, error)
            # A mistake before any work must not leave a user's own folder marked as an unfinished stage.
            untouched = not find_last_manifest(root) and not any(done["files"] for done in folder.list_markers())
            is_early_mistake = untouched and isinstance(error, UserError)
            if replaced.find_replaced(root) and is_early_mistake:
                replaced.restore_replaced(root)
                (root / ATTEMPT).unlink(missing_ok=True)
            elif replaced.find_replaced(root):
                kept = root / replaced.REPLACED
                log.info(f"The earlier output is in {kept}. Its command with --overwrite restores it.")
            elif is_new and is_early_mistake:
                folder.abandon()
            raise

    def run_and_upload(self, target: "RemoteFolder") -> None:
        """Run a stage whose --output is a URL: work in a local folder, and then upload that."""
        uploaded, root = self._find_upload(target), self.root
        if self.out.dry_run:
            action = Action.NOTHING if uploaded else Action.OVERWRITE if target.read_state()[0] else Action.RUN
            raise DryRunExit(self.job.dry_run_result(str(self.out.remote), action))
        if uploaded:
            log.info(f"{self.out.remote} is already finished: {describe_counts(uploaded['counts'])}")
            return
        target.check_writable()
        self.run()
        if not find_manifest(root):  # Slurm jobs go on with it
            return
        with lock_output(root / LOCK, root):  # another job may have changed either folder while this one worked
            if (manifest := find_manifest(root)) is None or not self.job.matches(manifest):
                raise UserError(f"Another job has begun to replace {target.url}. Wait for it, or stop it.")
            with target.lock_for_upload(root):
                if not self._find_upload(target):
                    target.upload(root, manifest)
            shutil.rmtree(root, ignore_errors=True)  # only now, since it holds the id of the upload's lock

    def _find_upload(self, target: "RemoteFolder") -> Manifest | None:
        """Return the remote manifest if this job is finished there. Refuse another's, unless it may be replaced."""
        manifest, sizes = target.read_state()
        try:
            if manifest and not self.job.matches(manifest):
                raise conflict_error(self.job, manifest, target.url, "results")
            if manifest:
                check_sizes(manifest, {name: sizes.get(name) for name in manifest["files"]}, target.url)
        except UserError:
            if not self.out.overwrite:
                raise
            return None
        return manifest


def clean_up_finished(root: Path, clean_up: Callable[[Manifest], None]) -> None:
    """Call `clean_up` under the lock, unless a new job has taken the folder: the files would then be that job's."""
    with suppress(UserError, OSError), lock_output(root / LOCK, root):
        if manifest := find_manifest(root):
            clean_up(manifest)


def _prepare_folder(job: StageJob, root: Path, overwrite: bool) -> OutputDir:
    """Remove our files that this job cannot reuse, and record the job in the folder."""
    folder = OutputDir(root)
    if manifest := find_manifest(root):
        _clean_up(folder)
        folder.prepare()
        folder.add_to_ledger([*manifest["files"], *manifest["logs"]])  # a copy of the folder may lack the ledger
        (root / MANIFEST).replace(root / EARLIER_MANIFEST)
    changed = job.changed_inputs(begun) if (begun := decision.find_unfinished_job(root)) else []
    if changed:
        folder.forget_unless(lambda key: job.includes(key, changed))
    if overwrite or (changed and not folder.list_markers()):  # other files in it may be named by the fingerprint
        folder.clear_work()
    if overwrite or replaced.find_replaced(root):
        replaced.set_aside(root, root / EARLIER_MANIFEST)
    folder.prepare()
    keep = {name for marker in folder.list_markers() if job.includes(marker["key"], []) for name in marker["files"]}
    if earlier := find_last_manifest(root):
        keep.update(earlier["files"])
    if not overwrite:
        keep.update(name for name in folder.list_owned() if name.startswith("logs/"))
    folder.remove_except(keep)
    write_json(root / JOB_FILE, {"format_version": FORMAT_VERSION} | job.record(), folder.work)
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
    manifest["files"] = {name: (root / name).stat().st_size for name in names if not name.startswith("logs/")}
    manifest["checksums"] = hash_files(root, manifest["files"])
    manifest["logs"] = [name for name in names if name.startswith("logs/")]
    write_json(root / MANIFEST, manifest, folder.work)
    fsync(root)
    for name in (EARLIER_MANIFEST, ATTEMPT):
        (root / name).unlink(missing_ok=True)
    _clean_up(folder)


def _clean_up(folder: OutputDir) -> None:
    """Remove what a finished output no longer needs. work/ goes last: while it exists, this is still to do."""
    replaced.discard_replaced(folder.root)
    folder.clear_work()
