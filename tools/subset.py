"""Choose packed rows up to a budget of tokens. It writes an index that the trainer takes, and copies no tokens.

python tools/subset.py --input packed --output packed-5b --tokens 5.3b

It falls short of the budget by less than one row. With the same method and seed, a smaller subset lies inside a
larger one. --method first is no fair sample, since best-fit packing puts the rows of long documents first: for the
first documents, use pack.py --max-tokens. Inputs must share a tokenizer. Each of their rows takes about 30 bytes of
memory.
"""

import runpy
from pathlib import Path

if not __package__:
    runpy.run_path(str(Path(__file__).resolve().parents[1] / "shared/checkout.py"))

from llm_foundry.shared import flags
from llm_foundry.shared.cli import Args, Parser, script
from llm_foundry.shared.utils.units import parse_token_count


def build_parser() -> Parser:
    parser = Parser(__file__, __doc__)
    add = parser.add_argument
    flags.add_token_input_flag(parser, "packed rows of one length")
    flags.add_output_flags(parser, "folder for the index")
    add("--tokens", type=parse_token_count, required=True, metavar="N", help="at most, without padding, such as 5.3b")
    add("--method", choices=["spread", "first", "shuffled"], default="spread", help="evenly, in order, or at random")
    flags.add_seed_flag(parser, "the rows of --method shuffled")
    flags.add_task_flags(parser, one_task=True)
    return parser


@script(build_parser, extra="data")
def main(args: Args) -> None:
    from llm_foundry.tools.corpora.subsets import subset

    subset(args.input, args.output_options, args.tokens, args.method, args.seed)


if __name__ == "__main__":
    main()
