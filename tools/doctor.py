"""Check this machine's software and disks, the network between ranks, or with --cluster a whole cluster.

python tools/doctor.py --extras data distributed --folders runs
python tools/doctor.py --language pt hi
sbatch --nodes=2 --gres=gpu:4 tools/slurm/doctor.sbatch
python tools/doctor.py --cluster marvin --dry-run

--cluster submits tiny jobs and writes a report: see docs/cluster-test.md. Inside a job, or with a flag that is for one
machine, it only names the profile by which this machine is checked.

The cluster test exits with 0 if a check passed and all others passed or were skipped, with 130 if it is interrupted,
with 2 on HTCondor, and else with 1. --gpus 0 tests a cluster without GPUs.
"""

import os
import runpy
from pathlib import Path

if not __package__:
    runpy.run_path(str(Path(__file__).resolve().parents[1] / "shared/checkout.py"))

from llm_foundry.shared import flags
from llm_foundry.shared.cli import Args, Parser, script
from llm_foundry.shared.scheduler.environment import get_rank_info
from llm_foundry.shared.utils.errors import FoundryError, UserError
from llm_foundry.shared.utils.units import parse_duration, parse_memory
from llm_foundry.shared.words.assignment import find_extras
from llm_foundry.shared.words.preparation import prepare_splitters
from llm_foundry.tools.diagnosis.cluster.options import CHECKS, ClusterTestOptions

_FOR_ONE_MACHINE = "extras folders min-free timeout sizes language thresholds list-extras download-only"
_FOR_A_CLUSTER = "checks partition gpus account deadline report-folder"


def build_parser() -> Parser:
    parser = Parser(__file__, __doc__)
    add, count = parser.add_argument, flags.at_least(1)
    add(
        "--cluster",
        metavar="NAME",
        help="test this cluster: a profile in shared/clusters/, or a profile's path",
    )
    add("--dry-run", action="store_true", help="print the cluster test's jobs, and check nothing")
    add = parser.add_argument_group("a cluster").add_argument
    add("--checks", nargs="+", choices=CHECKS, default=CHECKS, help="which to run")
    add("--partition", metavar="NAME", help="for all jobs; without it, the profile's test partitions")
    add("--gpus", type=flags.at_least(0), metavar="N", help="on each of the two nodes; replaces the setting test_gpus")
    add("--account", help="replaces the setting of that name")
    what = "cancel the jobs that have not ended after this time"
    add("--deadline", type=parse_duration, default="30m", metavar="TIME", help=what)
    add("--report-folder", type=flags.local_path, metavar="FOLDER", help="that the nodes see; else runs/doctor-DATE")
    add = parser.add_argument_group("one machine").add_argument
    add("--extras", nargs="+", default=[], metavar="EXTRA", help="fail if one of these is incomplete")
    add("--folders", nargs="+", type=flags.local_path, default=[], metavar="FOLDER", help="where you will write")
    add("--min-free", type=parse_memory, default="10G", metavar="SIZE", help="warn of less room in a folder")
    add("--timeout", type=count, default=120, metavar="SECONDS", help="for all ranks to reach the first")
    add("--sizes", nargs="+", type=parse_memory, metavar="SIZE", help="to all-reduce; 1M and 64M, and on GPUs also 1G")
    add = parser.add_argument_group("word splitters").add_argument
    add("--language", nargs="+", default=[], help="split a sample of each, such as ja or cym_Latn, or of all")
    add("--thresholds", type=flags.local_path, metavar="PATH", help="also each language of this folder or bundle")
    add("--list-extras", action="store_true", help="print the extras that the languages need, then stop")
    add("--download-only", action="store_true", help="fetch the languages' models, then stop")
    return parser


def list_given(args: Args, names: str) -> list[str]:
    """Return those of the flags that the command line or its --config file has set."""
    defaults, typed = vars(build_parser().parse([])), {word.split("=")[0] for word in args.argv}
    changed = {f"--{key.replace('_', '-')}" for key, value in vars(args).items() if value != defaults[key]}
    return [f"--{name}" for name in names.split() if f"--{name}" in typed | changed]


def is_cluster_test(args: Args) -> bool:
    in_job = os.environ.keys() & {"SLURM_JOB_ID", "_CONDOR_JOB_AD"}
    if args.cluster and not in_job and not list_given(args, _FOR_ONE_MACHINE):
        return True
    if misplaced := list_given(args, _FOR_A_CLUSTER):
        raise UserError(
            f"{misplaced[0]} is for the cluster test. Give --cluster NAME on a login node, without the flags that are "
            "for one machine."
        )
    return False


@script(build_parser, extra=None, check=is_cluster_test, own_download=True)
def main(args: Args) -> None:
    if is_cluster_test(args):
        from llm_foundry.tools.diagnosis.cluster.runner import check_cluster

        check_cluster(args.options(ClusterTestOptions))
    elif args.dry_run:
        print("This would check this machine, and submit no job.")
    else:
        check_here(args)


def check_here(args: Args) -> None:
    from llm_foundry.tools.diagnosis.machine import check_machine
    from llm_foundry.tools.diagnosis.network import check_interface, check_rendezvous, time_all_reduce
    from llm_foundry.tools.diagnosis.splitters import check_splitters, select_languages

    languages = select_languages(args.language, args.thresholds)
    if args.list_extras:
        print(",".join(find_extras(languages)))
        return
    if args.download_only:
        prepare_splitters(languages)
        return
    rank, ranks, local_rank = get_rank_info()
    if ranks > 1:
        check_interface()
        check_rendezvous(args.timeout)  # first, while the ranks are still in step
    findings = []
    if local_rank == 0:
        findings += check_machine(args.cluster, args.extras, args.folders, args.min_free)
        findings += check_splitters(languages)
    for finding in findings:
        if rank == 0 or finding.level != "ok":
            print(finding.line(with_host=ranks > 1), flush=True)
    if failed := [finding.subject for finding in findings if finding.level == "FAIL"]:
        raise FoundryError(f"These checks failed: {', '.join(dict.fromkeys(failed))}.")
    if ranks > 1:
        for finding in time_all_reduce(args.sizes, args.timeout):
            print(finding.line(with_host=False), flush=True)


if __name__ == "__main__":
    main()
