"""Read every file of a run, a stage or a folder of checkpoints, and compare it with the checksum that was stored.

python tools/verify.py runs/first
"""

import runpy
from pathlib import Path

if not __package__:
    runpy.run_path(str(Path(__file__).resolve().parents[1] / "shared/checkout.py"))

from llm_foundry.shared import flags
from llm_foundry.shared.cli import Args, Parser, script
from llm_foundry.tools.diagnosis.integrity import verify


def build_parser() -> Parser:
    parser = Parser(__file__, __doc__)
    parser.add_argument("folder", type=flags.local_path, metavar="DIR", help="with outputs anywhere below it")
    return parser


@script(build_parser, extra=None)
def main(args: Args) -> None:
    verify(args.folder)


if __name__ == "__main__":
    main()
