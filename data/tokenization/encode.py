"""Encode text into a memory-mapped token store.

python data/tokenization/encode.py --input unique --output tokens --tokenizer tok
"""

import argparse
import runpy
from pathlib import Path

if not __package__:
    runpy.run_path(str(Path(__file__).resolve().parents[2] / "shared/checkout.py"))

from llm_foundry.shared import flags
from llm_foundry.shared.cli import Parser, script


def build_parser() -> Parser:
    parser = Parser(__file__, __doc__)
    flags.add_input_flags(parser)
    flags.add_output_flags(parser, "folder for the token store", rejects=True, appends=True)
    add, switch = parser.add_argument, argparse.BooleanOptionalAction
    add("--tokenizer", required=True, help="a folder, or a name on the Hub")
    add("--bos", action=switch, help="start each document with BOS; if not given, as the tokenizer does")
    add("--eos", action=switch, default=True, help="end each document with EOS")
    add("--max-length", type=flags.at_least(1), metavar="N", help="cut documents into windows of N tokens")
    add("--stride", type=flags.at_least(0), default=0, metavar="N", help="tokens that two windows share")
    flags.add_task_flags(parser)
    return parser


@script(extra="data")
def main(argv: list[str] | None = None) -> None:
    args = build_parser().parse(argv)
    from llm_foundry.data.tokenization.stores.encoding import EncodingOptions, encode

    encode(
        flags.options(flags.InputOptions, args),
        flags.options(flags.OutputOptions, args),
        flags.options(flags.TaskOptions, args),
        flags.options(EncodingOptions, args),
    )


if __name__ == "__main__":
    main()
