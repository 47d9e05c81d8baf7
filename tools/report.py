"""Describe a run folder: report.html, one page that needs no network, and a model card and a data set card.

python tools/report.py --input runs/first --output runs/first/report
python tools/report.py --input runs/first --output public --model sft --dataset unique --excerpts 0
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
    add("--input", type=flags.local_path, required=True, help="folder of a recipe, a stage, or several stages")
    add("--model", type=flags.local_path, help="the stage for the model card; the last of the chain if not given")
    add("--dataset", type=flags.local_path, help="the stage for the data set card; the last of the chain if not given")
    add("--excerpts", type=flags.at_least(0), default=3, metavar="N", help="for each reason; 0 shows no document")
    flags.add_output_flags(parser, "folder for report.html, model-card.md and dataset-card.md")
    return parser


@script(build_parser, extra="tokenizer")
def main(args: Args) -> None:
    from llm_foundry.tools.reporting.run import ReportOptions
    from llm_foundry.tools.reporting.write import write_report

    write_report(args.options(ReportOptions), args.output_options)


if __name__ == "__main__":
    main()
