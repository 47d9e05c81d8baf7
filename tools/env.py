"""Print the variables that give sbatch this cluster's account and partition, for a shell to read.

source <(python tools/env.py --cluster marvin)
source <(python tools/env.py --cluster marvin --gpus 0 --time 1d)
"""

import runpy
import shlex
from pathlib import Path

if not __package__:
    runpy.run_path(str(Path(__file__).resolve().parents[1] / "shared/checkout.py"))

from llm_foundry.shared import flags
from llm_foundry.shared.cli import Args, Parser, script
from llm_foundry.shared.scheduler.profile import SHELL
from llm_foundry.shared.scheduler.resources import Allocation, ResourceRequest, allocate
from llm_foundry.shared.scheduler.submit import load_slurm_profile


def build_parser() -> Parser:
    parser = Parser(__file__, __doc__)
    flags.add_cluster_flag(parser)
    group = parser.add_argument_group("what the partition must allow", "One GPU, unless you give --gpus 0.")
    flags.add_request_flags(group, nodes=True, gpus=True)
    return parser


@script(build_parser, extra=None)
def main(args: Args) -> None:
    site = load_slurm_profile(args.cluster)
    has_gpus = bool(site["gpu_partitions"]) and not args.partition
    partition = allocate(site, args.options(ResourceRequest), Allocation(gpus=int(has_gpus))).partition
    variables = {
        "LLM_FOUNDRY_CLUSTER": site["cluster"] if site["known"] == "yes" else None,
        "SBATCH_ACCOUNT": site.account(),
        "SBATCH_PARTITION": partition,
        "SBATCH_QOS": site["qos"],
        **site.table("export"),
    }
    for name, value in variables.items():
        if value:
            print(f"export {name}={shlex.quote(value)}")
    print(f'export PATH={shlex.quote(str(SHELL / "bin"))}:"$PATH"')  # for templates that were copied elsewhere


if __name__ == "__main__":
    main()
