"""Pack documents into rows for training. It writes an index, and copies no tokens unless you ask.

python data/tokenization/pack.py --input split/train --output packed --seq-len 2048
"""

import runpy
from pathlib import Path

if not __package__:
    runpy.run_path(str(Path(__file__).resolve().parents[2] / "shared/checkout.py"))

from llm_foundry.shared import flags
from llm_foundry.shared.cli import Args, Parser, script
from llm_foundry.shared.utils.units import parse_token_count


def build_parser() -> Parser:
    parser = Parser(__file__, __doc__)
    flags.add_token_input_flag(parser, "token stores, or halves of splits")
    flags.add_output_flags(parser, "folder for the index")
    parser.add_argument("--seq-len", type=flags.at_least(2), required=True, metavar="N", help="tokens in a row")
    what = "best-fit decreasing cuts only documents longer than a row; concat fills every row"
    parser.add_argument("--strategy", choices=["bfd", "concat"], default="bfd", help=what)
    add = parser.add_argument
    add("--overlong", choices=["drop", "split"], help="for conversations longer than a row; drop if not given")
    add("--max-tokens", type=parse_token_count, metavar="N", help="take only the first documents, up to such as 5.3b")
    add("--materialize", action="store_true", help="write a shuffled copy of the rows, which needs no other folder")
    flags.add_seed_flag(parser, "the order of that copy")
    flags.add_task_flags(parser, one_task=True)
    return parser


@script(build_parser, extra="data")
def main(args: Args) -> None:
    from llm_foundry.data.tokenization.stores.packing import PackOptions, pack

    pack(args.input, args.output_options, args.options(PackOptions))


if __name__ == "__main__":
    main()
