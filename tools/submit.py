"""Submit any script as a job, with its template's resources unless you name others.

python tools/submit.py --cluster marvin --gpus 4 --time 1d alignment/sft.py --model base --input chats --output tuned
python tools/submit.py --cluster bender --dry-run data/filters/quality.py --input raw --output clean --language pt

The words after the script are its own. With a --, only the words after that are.

The template's resources are scaled to --gpus. Without GPUs, the memory of a script with several workers grows with
--cpus, up to the node's. The job goes to the profile's first partition that fits, and a request beyond the limits in
the profile or in sinfo is refused.

It prints the job's id. With --wait, it returns the job's exit code. An argument that contains a secret is passed in
the job's environment, and is not written to the job file.
"""

import os
import runpy
import sys
from contextlib import redirect_stdout
from pathlib import Path

if not __package__:
    runpy.run_path(str(Path(__file__).resolve().parents[1] / "shared/checkout.py"))

from llm_foundry.shared import flags
from llm_foundry.shared.cli import Parser, script
from llm_foundry.shared.scheduler import slurm
from llm_foundry.shared.scheduler.condor import submit_to_condor
from llm_foundry.shared.scheduler.job_files import JobCommand, JobTemplate, render_sbatch
from llm_foundry.shared.scheduler.offline import refuse_network_use
from llm_foundry.shared.scheduler.profile import ClusterProfile
from llm_foundry.shared.scheduler.resources import Allocation, ResourceRequest, allocate
from llm_foundry.shared.scheduler.submit import build_job_options, make_job_name, submit_and_wait
from llm_foundry.shared.utils.errors import UserError
from llm_foundry.shared.utils.install import ROOT
from llm_foundry.tools.pipeline.offline import list_login_steps
from llm_foundry.tools.pipeline.scripts import Script

ONE_RANK = Allocation(gpus=1, cpus=8, memory=32 << 10)


def build_parser() -> Parser:
    parser = Parser(__file__, __doc__)
    add = parser.add_argument
    add("target", metavar="SCRIPT", help="such as distributed/train.py, or a Python file of your own")
    flags.add_cluster_flag(parser)
    flags.add_request_flags(parser, nodes=True, gpus=True)
    add("--account", help="replaces the setting of that name")
    add("--ranks", action="store_true", help="start a file of your own once for each GPU, with torchrun's variables")
    add("--after", type=flags.at_least(1), action="append", metavar="JOB", help="start when that job has ended well")
    add("--no-check", action="store_true", help="submit without a dry run of the script, which checks its inputs")
    flags.add_wait_flag(parser, default=False)
    add("--dry-run", action="store_true", help="print the job file, and submit nothing")
    return parser


def split_argv(parser: Parser, words: list[str]) -> tuple[list[str], list[str]]:
    """Return this script's words and the submitted one's."""
    if "--" in words:
        return words[: words.index("--")], words[words.index("--") + 1 :]
    place = 0
    while place < len(words) and words[place].startswith("-"):
        action = parser.action(words[place])
        place += 2 if action and action.nargs != 0 else 1
    return words[: place + 1], words[place + 1 :]


def list_jobs_to_await(job: str, dry_run: bool) -> list[str]:
    """Return the job, or those that it has handed its work to. An array's other tasks may still run."""
    successors = [] if dry_run else slurm.find_successors(job)
    ids = list(dict.fromkeys(found.id.partition("_")[0] for found in successors))
    return [job, *ids] if not ids or "_" in successors[0].id else [max(ids, key=int)]


def prepare_offline(target: Script, words: list[str], fetch: bool) -> None:
    """Refuse a command that needs the internet in its job, and download what another would look for."""
    refuse_network_use(args := target.check(words))
    if target.name == "tools/run.py":
        list_login_steps([step for step in target.module.steps_of(args) if step.name not in (args.keep or ())])
    if fetch and target.takes("--download-only"):
        with redirect_stdout(sys.stderr):  # stdout is for the job's id
            target.run(*words, "--download-only")


@script(extra=None)
def main(argv: list[str] | None = None) -> None:
    parser = build_parser()
    own, words = split_argv(parser, sys.argv[1:] if argv is None else argv)
    args = parser.parse(own)
    site, request = ClusterProfile.load(args.cluster), args.options(ResourceRequest)
    site.settings["account"] = args.account or site["account"]
    os.environ.update(site.table("export"))
    path = Path(args.target).resolve()
    is_foreign = path.is_file() and not (path.is_relative_to(ROOT) and b"\n@script(" in path.read_bytes())
    target = None if is_foreign else Script.find(args.target)
    without_template = JobTemplate("ranks", ONE_RANK) if args.ranks else JobTemplate()
    template = JobTemplate.of(target.name) if target else without_template
    command = JobCommand(target.name if target else str(path), words, template.mode)
    if target:
        target.check(words)
        # A data stage has these too, but they do nothing without its --executor.
        resources = ["--cluster", "--partition", "--time", "--cpus", "--memory"]
        ours = {"--dry-run", *([] if "--executor" in words else resources)}
        if misplaced := ours.intersection(word.split("=")[0] for word in words):
            raise UserError(f"{misplaced.pop()} would go to {target.name}. Put it before the script's name.")
        if template.mode == "task" and (request.nodes or 1) > 1 and target.name != "tools/run.py":
            raise UserError(f"{target.name} uses one node. A data stage spreads over many with its --executor slurm.")
    allocation = allocate(site, request, template.usual)
    if target and not args.no_check:
        (target.prepare if args.after or args.dry_run else target.dry_run)(words)
    if target and site["offline"] == "yes":
        prepare_offline(target, words, fetch=not (args.no_check or args.dry_run))

    name = make_job_name(Path(command.script).stem)
    if site["scheduler"] == "htcondor":
        if args.after or args.wait:
            raise UserError("--after and --wait need Slurm.")
        submit_to_condor(site, allocation, command, name, args.dry_run)
        return
    options = build_job_options(site, template, request, name)
    if args.after:
        jobs = [job for given in args.after for job in list_jobs_to_await(str(given), args.dry_run)]
        options |= {"dependency": ":".join(["afterok", *jobs]), "kill-on-invalid-dep": "yes"}
    print(render_sbatch(site, options, command) if args.dry_run else submit_and_wait(site, options, command, args.wait))


if __name__ == "__main__":
    main()
