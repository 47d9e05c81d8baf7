"""Estimate a run's memory, layout, GPU hours and learning rate. It needs no GPU and no data.

python distributed/plan.py --config distributed/configs/qwen3-8b.toml --cluster marvin --nodes 8 --tokens 150b
"""

import runpy
from pathlib import Path

if not __package__:
    runpy.run_path(str(Path(__file__).resolve().parents[1] / "shared/checkout.py"))

from llm_foundry.distributed.run_config import SECTIONS, read_sections
from llm_foundry.shared import flags
from llm_foundry.shared.cli import Args, Parser, script
from llm_foundry.shared.utils.units import parse_token_count


def build_parser() -> Parser:
    parser = Parser(__file__, __doc__, sections=SECTIONS)
    add, count = parser.add_argument, flags.at_least(1)
    add("--set", nargs="+", action="extend", metavar="SECTION.KEY=VALUE", help="override keys of --config")
    add("--tokens", type=parse_token_count, metavar="N", help="such as 20b; else the config's steps times its batch")
    add("--seq-len", type=flags.at_least(2), metavar="N", help="tokens in a row; else the model's most, up to 4,096")
    add("--tokenizer", help="for the size of the vocabulary; else model.vocab_size, or 32,000")
    flags.add_cluster_flag(parser)
    add("--partition", metavar="NAME", help="else the cluster's first one with GPUs")
    add("--card", metavar="NAME", help="such as A100 or 'H100 PCIe'; else the partition's")
    add("--nodes", type=count, metavar="N", help="else the fewest on which the model fits")
    add("--gpus", type=count, metavar="N", help="on each node; else the partition's, or 4")
    add("--mfu", type=flags.share, metavar="SHARE", help="one GPU's, from gpu_check.py; else 0.4, or 0.25 if not dense")
    add("--node-gbits", type=count, metavar="N", help="a GPU's link within its node; else the card's usual one")
    add("--network-gbits", type=count, default=200, metavar="N", help="a node's link to the others")
    add("--json", action="store_true", help="print the figures as JSON")
    return parser


@script(build_parser, extra="distributed")
def main(args: Args) -> None:
    model, training, parallel = read_sections(args)
    from llm_foundry.distributed.planner.hardware import find_hardware
    from llm_foundry.distributed.planner.report import PlannerOptions, print_plan

    hardware = find_hardware(args.cluster, args.partition, args.card, args.gpus, args.node_gbits, args.network_gbits)
    print_plan(model, training, parallel, hardware, args.options(PlannerOptions))


if __name__ == "__main__":
    main()
