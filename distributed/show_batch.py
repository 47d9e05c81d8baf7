"""Print the documents that a step of a run trains on, as JSON lines.

python distributed/show_batch.py --checkpoint checkpoints --step 310
"""

import runpy
from pathlib import Path

if not __package__:
    runpy.run_path(str(Path(__file__).resolve().parents[1] / "shared/checkout.py"))

from llm_foundry.shared import flags
from llm_foundry.shared.cli import Args, Parser, script


def build_parser() -> Parser:
    parser = Parser(__file__, __doc__)
    parser.add_argument("--checkpoint", type=flags.local_path, required=True, metavar="DIR", help="the run's folder")
    parser.add_argument("--step", type=flags.at_least(1), required=True, metavar="N", help="as in metrics.jsonl")
    parser.add_argument("--datasets", nargs="+", default=[], metavar="PACKED", help="if they have moved")
    return parser


@script(build_parser, extra="distributed")
def main(args: Args) -> None:
    from llm_foundry.distributed.checkpointing.rewind import print_batch

    print_batch(args.checkpoint, args.step, args.datasets)


if __name__ == "__main__":
    main()
