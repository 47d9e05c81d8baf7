"""Check every kernel against the plain path, measure the shipped configs' speed beside peers, and write a report.

    python tools/benchmarks/gpu_check.py --output gpu-report

The report is written anew after each result. With several ranks it also measures scaling over 1, 2, 4 and more nodes.
On a CPU it runs the same code at a tiny size, and lists what it skipped. tools/benchmarks/trainer.py --help says how
to make the peers' environments.
"""

import runpy
from pathlib import Path

if not __package__:
    runpy.run_path(str(Path(__file__).resolve().parents[2] / "shared/checkout.py"))

from llm_foundry.shared import flags
from llm_foundry.shared.cli import Args, Parser, script
from llm_foundry.tools.benchmarks.peers.launching import add_python_flags, get_pythons

PARTS = ["kernels", "speed", "models", "scaling", "layouts", "rollouts", "generation", "energy"]
# In the order in which they get the time.
CONFIGS = ["llama-1b", "mixtral-3b", "qwen3-8b", "qwen3-moe-30b", "phi3-3b"]
SMALL_CONFIGS = ["qwen3-600m", "llama-50m", "qwen3.5-530m", "granite-hybrid-330m"]


def build_parser() -> Parser:
    parser = Parser(__file__, __doc__)
    add = parser.add_argument
    add("--output", type=flags.local_path, default=Path("gpu-report"), help="a new folder for report.md and the logs")
    add("--parts", nargs="+", choices=PARTS, default=PARTS, help="what to run")
    what = "the configs for speed and scaling; else all, and for scaling those of 1B parameters or more"
    add("--configs", nargs="+", choices=CONFIGS + SMALL_CONFIGS, metavar="NAME", help=what)
    what = "the limit for kernels and speed together, for models, and for each other run"
    add("--minutes", type=flags.at_least(1), default=9, metavar="N", help=what)
    add_python_flags(parser)
    add("--task", help="used by the check to start its own processes")
    return parser


@script(build_parser, extra="distributed")
def main(args: Args) -> None:
    from llm_foundry.tools.benchmarks.gpu.runner import GpuCheck, do_task

    if args.task:
        do_task(args.task, args.output, get_pythons(args))
    else:
        configs = [list(dict.fromkeys(args.configs or default)) for default in (CONFIGS + SMALL_CONFIGS, CONFIGS)]
        GpuCheck(args.output, args.parts, args.minutes * 60, configs[0], configs[1], get_pythons(args)).run()


if __name__ == "__main__":
    main()
