"""Check every kernel and FP8 against the plain path, measure speed beside Trainer, and write a report.

    python tools/benchmarks/gpu_check.py --output gpu-report

--minutes limits its time. With several ranks it also measures scaling over 1, 2, 4 and more nodes.
On a CPU it runs the same code at a tiny size, and lists what it skipped.
"""

import runpy
from pathlib import Path

if not __package__:
    runpy.run_path(str(Path(__file__).resolve().parents[2] / "shared/checkout.py"))

from llm_foundry.shared import flags
from llm_foundry.shared.cli import Args, Parser, script

PARTS = ["kernels", "speed", "models", "scaling", "layouts", "rollouts", "generation", "energy"]


def build_parser() -> Parser:
    parser = Parser(__file__, __doc__)
    add = parser.add_argument
    add("--output", type=flags.local_path, default=Path("gpu-report"), help="a new folder for report.md and the logs")
    add("--parts", nargs="+", choices=PARTS, default=PARTS, help="what to run")
    what = "the limit for the first three parts together, and for each other run"
    add("--minutes", type=flags.at_least(1), default=9, metavar="N", help=what)
    add("--task", help="used by the check to start its own processes")
    return parser


@script(build_parser, extra="distributed")
def main(args: Args) -> None:
    from llm_foundry.tools.benchmarks.gpu.runner import check, do_task

    if args.task:
        do_task(args.task, args.output)
    else:
        check(args.output, args.parts, args.minutes)


if __name__ == "__main__":
    main()
