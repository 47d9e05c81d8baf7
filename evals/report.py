"""Write a Markdown report on scores: a ranking, curves over training, and whether a difference is real.

python evals/report.py --input scores --output report
python evals/report.py --input scores --output report --compare checkpoints:250 checkpoints:500
python evals/report.py --input scores --output report --compare base adapted --new pt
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
    add("--input", nargs="+", type=flags.local_path, required=True, metavar="SCORES", help="outputs of run.py")
    what = "a baseline, then the models to compare with it, or else all others; the best two if not given"
    add("--compare", nargs="+", metavar="MODEL[:STEP]", help=what)
    add("--suite", help="report only this suite's benchmarks, with its metrics and chances: a name or a TOML file")
    new = "the language that the models were adapted to, or its tasks: adds a table of gain and forgetting"
    add("--new", nargs="+", metavar="LANGUAGE|TASK", help=new)
    flags.add_output_flags(parser, "folder for report.md and its plots; an earlier report there is replaced")
    return parser


@script(build_parser, extra="evals")
def main(args: Args) -> None:
    from llm_foundry.evals.reporting.report import write_report

    write_report(args.input, args.compare, args.suite, args.new, args.output_options)


if __name__ == "__main__":
    main()
