"""Check the stack, driver, torch, extras and disk space. With several ranks, also check the network between them.

python tools/doctor.py --extras data distributed --folders runs
sbatch --nodes=2 --gres=gpu:4 tools/slurm/doctor.sbatch
"""

import runpy
from pathlib import Path

if not __package__:
    runpy.run_path(str(Path(__file__).resolve().parents[1] / "shared/checkout.py"))

from llm_foundry.shared import flags
from llm_foundry.shared.cli import Args, Parser, script
from llm_foundry.shared.scheduler.environment import get_rank_info
from llm_foundry.shared.utils.errors import FoundryError
from llm_foundry.shared.utils.units import parse_memory


def build_parser() -> Parser:
    parser = Parser(__file__, __doc__)
    add, count = parser.add_argument, flags.at_least(1)
    flags.add_cluster_flag(parser)
    add("--extras", nargs="+", default=[], metavar="EXTRA", help="fail if one of these is incomplete")
    add("--folders", nargs="+", type=flags.local_path, default=[], metavar="FOLDER", help="where you will write")
    add("--min-free", type=parse_memory, default="10G", metavar="SIZE", help="warn of less room in a folder")
    add("--timeout", type=count, default=120, metavar="SECONDS", help="for all ranks to reach the first")
    add("--sizes", nargs="+", type=parse_memory, metavar="SIZE", help="to all-reduce; 1M and 64M, and on GPUs also 1G")
    return parser


@script(build_parser, extra=None)
def main(args: Args) -> None:
    from llm_foundry.tools.diagnosis.machine import check_machine
    from llm_foundry.tools.diagnosis.network import check_rendezvous, time_all_reduce

    rank, ranks, local_rank = get_rank_info()
    if ranks > 1:
        check_rendezvous(args.timeout)  # first, while the ranks are still in step
    findings = check_machine(args.cluster, args.extras, args.folders, args.min_free) if local_rank == 0 else []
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
