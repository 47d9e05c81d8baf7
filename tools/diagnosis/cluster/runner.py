"""Runs the cluster test: submit all checks at once, watch them until the deadline, and leave no job behind.

At the deadline, at Ctrl-C, on `kill` and when the terminal is lost, it cancels its jobs and still writes the report.
"""

import os
import signal
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from llm_foundry.shared.scheduler import slurm
from llm_foundry.shared.scheduler.job_files import render_sbatch, submit
from llm_foundry.shared.scheduler.profile import ClusterProfile
from llm_foundry.shared.utils.errors import FoundryError, UserError, first_line, make_error
from llm_foundry.shared.utils.logs import log, redact
from llm_foundry.shared.utils.units import format_duration
from llm_foundry.tools.diagnosis.cluster.causes import NEVER_STARTS, explain_failure, find_cause
from llm_foundry.tools.diagnosis.cluster.checks import JOB_CHECKS, ClusterCheck, Skipped
from llm_foundry.tools.diagnosis.cluster.options import CHECKS, ClusterTestOptions
from llm_foundry.tools.diagnosis.cluster.privacy import anonymize
from llm_foundry.tools.diagnosis.cluster.report import Verdict, count_statuses, format_report
from llm_foundry.tools.diagnosis.machine import check_machine

_MOST_SECONDS_BETWEEN_LOOKS = 10
_SECONDS_TO_CANCEL = 90  # Slurm usually gives a cancelled job 30


def check_cluster(options: ClusterTestOptions) -> None:
    site = _load_profile(options)
    folder = (options.report_folder or Path("runs", time.strftime("doctor-%Y%m%d-%H%M%S"))).absolute()
    checks = [kind(site, options, folder / kind.name) for kind in JOB_CHECKS if kind.name in options.checks]
    if options.dry_run:
        _print_jobs(checks)
        return
    if not slurm.is_installed():
        raise UserError("sbatch is not on PATH. Run this on the cluster's login node, or give --dry-run.")
    if folder.exists() and any(folder.iterdir()):
        raise UserError(f"{folder} is not empty. Choose another --report-folder.")
    folder.mkdir(parents=True, exist_ok=True)

    test, interrupted = ClusterTest(site, options, folder, checks), False
    try:
        with _handle_signals(signal.default_int_handler):
            test.run()
    except KeyboardInterrupt:
        interrupted = True
    finally:
        with _handle_signals(signal.SIG_IGN):  # a second Ctrl-C must not leave jobs behind
            test.abandon(interrupted)
    verdicts = [test.verdicts[name] for name in CHECKS]
    report, path = format_report(site, verdicts), folder / "report.md"
    path.write_text(f"```text\n{anonymize(report, site, folder)}\n```\n", "utf-8", "replace")
    print(redact(report))
    shareable = f"{path} has this without your names and paths, to paste into a bug report."
    if interrupted or {verdict.status for verdict in verdicts} - {"skipped"} != {"passed"}:
        raise make_error(
            f"The cluster test did not pass: {count_statuses(verdicts)}. {shareable}", 130 if interrupted else 1
        )
    log.info(shareable)


def _load_profile(options: ClusterTestOptions) -> ClusterProfile:
    site = ClusterProfile.load(options.cluster)
    if site["scheduler"] != "slurm":
        submit_to = f"foundry submit --cluster {options.cluster} --gpus 2"
        raise UserError(
            f"The cluster test needs Slurm, and {site['name']} has HTCondor. Check a node and its GPUs with "
            f"`{submit_to} doctor`, and then with `{submit_to} gpu_check`."
        )
    site.settings["account"] = options.account or site["account"]
    os.environ.update(site.table("export"))
    return site


def _print_jobs(checks: Sequence[ClusterCheck]) -> None:
    for check in checks:
        print(f"# ---- {check.name}: {check.__doc__}")
        try:
            print("\n".join(render_sbatch(check.site, *job) for job in check.plan()))
        except Skipped as reason:
            print(f"# Skipped. {reason}\n")


@contextmanager
def _handle_signals(handler: Any) -> Iterator[None]:
    """Handle Ctrl-C, kill and a lost terminal alike. One that is ignored, as under nohup, stays so."""
    numbers = [n for n in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP) if signal.getsignal(n) != signal.SIG_IGN]
    previous = {number: signal.signal(number, handler) for number in numbers}
    try:
        yield
    finally:
        for number, before in previous.items():
            signal.signal(number, before)


class ClusterTest:
    """One run of the checks, and their verdicts so far."""

    def __init__(
        self, site: ClusterProfile, options: ClusterTestOptions, folder: Path, checks: list[ClusterCheck]
    ) -> None:
        self.site, self.options, self.folder, self.checks = site, options, folder, checks
        left_out = [name for name in CHECKS if name not in options.checks]
        self.verdicts = {name: Verdict(name, "skipped", "It is not among --checks.") for name in left_out}
        self._last_seen: dict[str, str] = {}

    def run(self) -> None:
        started = time.monotonic()
        for check in self.checks:
            self._submit(check)
        if "login" in self.options.checks:
            self._record(self._check_login_node())
        log.info(f"Waiting for up to {format_duration(self.options.deadline)}. Ctrl-C cancels the jobs.")
        while True:
            for check in self.checks:
                if check.name not in self.verdicts:
                    self._look_at(check)
            waited = time.monotonic() - started
            if len(self.verdicts) == len(CHECKS) or waited > self.options.deadline:
                return
            time.sleep(min(0.5 + waited / 50, _MOST_SECONDS_BETWEEN_LOOKS))

    def abandon(self, interrupted: bool) -> None:
        """Cancel the jobs that are left, and call their checks unfinished."""
        left = _cancel(self.checks)
        when = "the test was interrupted" if interrupted else "the deadline came"
        for name in CHECKS:
            if name not in self.verdicts:
                seen = self._last_seen.get(name)
                cause = f"The last that Slurm said: {seen}" if seen else ""
                fix = f"Run it again with --checks {name}"
                fix += "." if interrupted else ", and a longer --deadline or another --partition."
                self.verdicts[name] = Verdict(name, "unfinished", f"It had not ended when {when}.", cause, fix)
        if left:
            log.warning(f"Some jobs may still be in the queue. End them with: scancel --name {','.join(left)}")

    def _check_login_node(self) -> Verdict:
        findings = check_machine(self.options.cluster, [], [self.folder], self.options.min_free)
        shown = [each for each in findings if each.level in ("WARN", "FAIL") or each.subject in ("stack", "python")]
        lines = [each.line(with_host=False) for each in shown]
        if failed := [line for line in lines if line.startswith("FAIL")]:
            fix = find_cause(failed, self.site)[1]
            return Verdict("login", "failed", "This node's own checks failed.", "; ".join(failed), fix)
        return Verdict("login", "passed", "\n".join(["This node's own checks passed.", *lines]))

    def _submit(self, check: ClusterCheck) -> None:
        try:
            jobs, after = check.plan(), list[str]()
            check.prepare()
            for lines, command in jobs:
                job = submit(self.site, lines, command, *after)
                log.info(f"{check.name}: submitted job {job}")
                after = [f"--dependency=afterok:{job}", "--kill-on-invalid-dep=yes"]
        except Skipped as reason:
            self._record(Verdict(check.name, "skipped", str(reason)))
        except UserError as error:
            self._fail_unstarted(check, "Its job could not be submitted.", str(error))

    def _look_at(self, check: ClusterCheck) -> None:
        try:
            jobs = _find_jobs(check)
        except slurm.SlurmError as error:  # a controller restarts now and then, and the jobs go on
            self._last_seen[check.name] = first_line(error)
            return
        if stuck := [job for job in jobs if job.state == "PENDING" and NEVER_STARTS.search(job.reason)]:
            self._fail_unstarted(check, "Slurm took its job, but would never start it.", f"job {stuck[0]}")
        elif not jobs:
            self._record(self._judge(check))
        elif (seen := ", ".join(f"job {job}" for job in jobs)) != self._last_seen.get(check.name):
            self._last_seen[check.name] = seen
            log.info(f"{check.name}: {seen}")

    def _judge(self, check: ClusterCheck) -> Verdict:
        try:
            return Verdict(check.name, "passed", check.judge())
        except Skipped as reason:
            return Verdict(check.name, "skipped", str(reason))
        except FoundryError as error:
            return explain_failure(check.name, str(error), check.list_logs(), self.site)

    def _fail_unstarted(self, check: ClusterCheck, text: str, cause: str) -> None:
        # Here the login node was refused, so the fix for a job that may not submit would mislead.
        fix = find_cause([cause.removeprefix("Slurm refused the job")], self.site)[1]
        self._record(Verdict(check.name, "failed", text, cause, fix))
        _cancel([check])

    def _record(self, verdict: Verdict) -> None:
        self.verdicts[verdict.check] = verdict
        log.info(f"{verdict.check}: {verdict.status}")


def _find_jobs(check: ClusterCheck) -> list[slurm.QueuedJob]:
    # Twice, since a job may submit others under a new name and end, between the reading of the names and squeue.
    return slurm.find_jobs(check.list_job_names()) or slurm.find_jobs(check.list_job_names())


def _cancel(checks: Sequence[ClusterCheck]) -> list[str]:
    """Cancel the checks' jobs until none is left, as one may submit another while it ends. Returns the names left."""
    deadline = time.monotonic() + _SECONDS_TO_CANCEL
    while time.monotonic() < deadline:
        with suppress(slurm.SlurmError):
            if not (jobs := [job for check in checks for job in _find_jobs(check)]):
                return []
            slurm.cancel(job.id for job in jobs if job.state != "COMPLETING")
        time.sleep(1)
    return [name for check in checks for name in check.list_job_names()]
