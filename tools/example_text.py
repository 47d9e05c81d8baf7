"""Write English text that is on every machine: the documentation inside Python and its libraries.

python tools/example_text.py --output raw
"""

import runpy
from pathlib import Path

if not __package__:
    runpy.run_path(str(Path(__file__).resolve().parents[1] / "shared/checkout.py"))

from llm_foundry.shared import flags
from llm_foundry.shared.cli import Args, Parser, script


def build_parser() -> Parser:
    parser = Parser(__file__, __doc__)
    flags.add_output_flags(parser, "folder for the records")
    parser.add_argument("--characters", type=flags.at_least(1), default=3_000_000, metavar="N", help="about this many")
    return parser


@script(build_parser, extra="tokenizer")
def main(args: Args) -> None:
    from llm_foundry.tools.demo.documentation import write_documentation

    write_documentation(args.output_options, args.characters)


if __name__ == "__main__":
    main()
