"""Set documents aside for validation: writes OUTPUT/train and OUTPUT/validation, and copies no tokens.

python data/tokenization/split.py --input tokens --output split --validation 0.01

A share sets aside each text with that probability, and at least one. A number sets aside that many documents, with the
copies and windows of the last. It refers to a store before its first --append, and later documents go at the same rate.
It is refused if the store has grown more than tenfold, or if that rate is over a quarter. If a shard has no .ds.keys
file, as after an import or in the first release, all inputs are hashed by their tokens, so the split depends on the
tokenizer and the window length.
"""

import runpy
from pathlib import Path

if not __package__:
    runpy.run_path(str(Path(__file__).resolve().parents[2] / "shared/checkout.py"))

from llm_foundry.shared import flags
from llm_foundry.shared.cli import Args, Parser, script
from llm_foundry.shared.utils.units import parse_count_or_share


def build_parser() -> Parser:
    parser = Parser(__file__, __doc__)
    flags.add_token_input_flag(parser, "token stores")
    flags.add_output_flags(parser, "folder for train/ and validation/")
    what = "documents to set aside, by their content"
    parser.add_argument("--validation", type=parse_count_or_share, default=20_000, metavar="N|SHARE", help=what)
    flags.add_seed_flag(parser, "which documents are chosen")
    flags.add_task_flags(parser, one_task=True)
    return parser


@script(build_parser, extra="data")
def main(args: Args) -> None:
    from llm_foundry.data.tokenization.stores.splitting import split

    split(args.input, args.output_options, args.validation, args.seed)


if __name__ == "__main__":
    main()
