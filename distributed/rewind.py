"""Roll a stopped run back to a checkpoint, and leave out the batches of some steps. Nothing is deleted.

    python distributed/rewind.py --checkpoint checkpoints --to-step 250 --skip 300-320

Then run the same training command again. This is no flag of that command, because a requeued job would
roll back each time.
"""

import argparse
import re
import runpy
from pathlib import Path

if not __package__:
    runpy.run_path(str(Path(__file__).resolve().parents[1] / "shared/checkout.py"))

from llm_foundry.shared import flags
from llm_foundry.shared.cli import Args, Parser, script


def step_range(text: str) -> range:
    match = re.fullmatch(r"(\d+)(?:-(\d+))?", text)
    if not match or not (steps := range(int(match[1]), int(match[2] or match[1]) + 1)):
        raise argparse.ArgumentTypeError(f"'{text}' is not a step or a rising range of steps, such as 2140-2160")
    return steps


def build_parser() -> Parser:
    parser = Parser(__file__, __doc__)
    parser.add_argument("--checkpoint", type=flags.local_path, required=True, metavar="DIR", help="the run's folder")
    parser.add_argument("--to-step", type=flags.at_least(1), metavar="N", help="the newest checkpoint if not given")
    parser.add_argument("--skip", type=step_range, metavar="FIRST-LAST", help="steps as in metrics.jsonl, inclusive")
    return parser


@script(build_parser, extra="distributed")
def main(args: Args) -> None:
    if not (args.to_step or args.skip):
        build_parser().error("Give --to-step, --skip or both")
    from llm_foundry.distributed.checkpointing.rewind import rewind

    rewind(args.checkpoint, args.to_step, args.skip)


if __name__ == "__main__":
    main()
