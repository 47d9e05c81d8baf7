"""Estimate a run's memory, layout and GPU hours, or choose a whole run for your text and hours. It needs no GPU.

python distributed/plan.py --config distributed/configs/qwen3-8b.toml --cluster marvin --nodes 8 --tokens 150b
python distributed/plan.py --unique-tokens 2b --gpu-hours 500 --card A100 --output run.toml
"""

import runpy
from pathlib import Path

if not __package__:
    runpy.run_path(str(Path(__file__).resolve().parents[1] / "shared/checkout.py"))

from llm_foundry.distributed.run_config import SECTIONS
from llm_foundry.distributed.runs.phase_configs import read_phase_sections
from llm_foundry.shared import flags
from llm_foundry.shared.cli import Args, Parser, script
from llm_foundry.shared.utils.errors import UserError
from llm_foundry.shared.utils.units import parse_token_count


def build_parser() -> Parser:
    parser = Parser(__file__, __doc__, sections=SECTIONS)
    add, count = parser.add_argument, flags.at_least(1)
    add("--set", nargs="+", action="extend", metavar="SECTION.KEY=VALUE", help="override keys of --config")
    add("--phase", type=count, metavar="N", help="which of the config's [[phases]] to estimate")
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
    add = parser.add_argument_group("choosing a run").add_argument
    add("--gpu-hours", type=flags.positive_number, metavar="N", help="the most that the run may take")
    add("--datasets", nargs="+", metavar="PACKED", help="the outputs of pack.py that it will train on")
    add("--unique-tokens", type=parse_token_count, metavar="N", help="such as 2b; else those of --datasets")
    add("--epochs", type=flags.positive_number, metavar="N", help="fix the length, as --tokens does, in unique tokens")
    add("--ladder", type=flags.local_path, metavar="DIR", help="your fitted scaling law; else the published one")
    what = "refuse a run with more than N times the parameters or the tokens of any of its rungs"
    add("--max-extrapolation", type=flags.positive_number, default=10.0, metavar="N", help=what)
    add("--output", type=flags.local_path, metavar="FILE", help="the TOML file for train.py --config")
    add("--overwrite", action="store_true", help="replace that file if it differs")
    return parser


def check_flags(args: Args) -> None:
    for key in () if args.gpu_hours else ("datasets", "unique_tokens", "epochs", "ladder", "output"):
        if getattr(args, key):
            raise UserError(f"--{key.replace('_', '-')} needs --gpu-hours.")
    if args.gpu_hours and not (args.datasets or args.unique_tokens):
        raise UserError("--gpu-hours needs --unique-tokens, or the packed rows as --datasets.")
    has_phases = args.phase or "phases" in args.sections or any(each.startswith("phases.") for each in args.set or ())
    if args.gpu_hours and has_phases:
        raise UserError("--gpu-hours chooses a run without phases. Remove [[phases]] and --phase.")
    if args.ladder and not (args.datasets or args.tokenizer):
        raise UserError("A ladder's law holds for its own tokenizer. Give that as --tokenizer, or rows as --datasets.")
    if args.epochs and args.tokens:
        raise UserError("Give --epochs or --tokens, not both.")
    if args.output and (args.output.suffix != ".toml" or args.output.resolve() == Path(args.config or "").resolve()):
        raise UserError("--output must be a file that ends in .toml, other than --config.")


@script(build_parser, extra="distributed", check=check_flags)
def main(args: Args) -> None:
    check_flags(args)
    sections = None if args.gpu_hours else read_phase_sections(args, args.phase)
    from llm_foundry.distributed.planner.budget import BudgetOptions, plan_budget
    from llm_foundry.distributed.planner.hardware import find_hardware
    from llm_foundry.distributed.planner.report import PlannerOptions, print_plan

    hardware = find_hardware(args.cluster, args.partition, args.card, args.gpus, args.node_gbits, args.network_gbits)
    if sections:
        print_plan(*sections, hardware, args.options(PlannerOptions))
    else:
        plan_budget(args, hardware, args.options(BudgetOptions), args.options(PlannerOptions))


if __name__ == "__main__":
    main()
