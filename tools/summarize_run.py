"""Summarise training runs: loss, speed, hours, energy and emissions. With --output, also plot them.

python tools/summarize_run.py --input model --nodes 4
python tools/summarize_run.py --input adamw muon --output curves

Hours follow from the logged tokens and speeds. They leave out start-up and steps lost to a kill, and in pretraining
also validation and saving. Energy is the sum over nodes and restarts. Once a run has trained further, plotting into
the same folder needs --overwrite.
"""

import runpy
from pathlib import Path

if not __package__:
    runpy.run_path(str(Path(__file__).resolve().parents[1] / "shared/checkout.py"))

from llm_foundry.shared import flags
from llm_foundry.shared.cli import Args, Parser, script


def build_parser() -> Parser:
    parser = Parser(__file__, __doc__)
    add = parser.add_argument
    add("--input", nargs="+", type=flags.local_path, required=True, help="trainers' outputs, finished or not")
    add("--nodes", nargs="+", type=flags.at_least(1), metavar="N", help="of all runs or of each, for figures per node")
    flags.add_output_flags(parser, "folder for summary.json and the plots", required=False)
    return parser


@script(build_parser, extra="tokenizer")
def main(args: Args) -> None:
    from llm_foundry.tools.curves.summary import summarize

    summarize(args.input, args.nodes, args.output_options if args.output else None)


if __name__ == "__main__":
    main()
