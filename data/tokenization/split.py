"""Set documents aside for validation: writes OUTPUT/train and OUTPUT/validation, and copies no tokens.

python data/tokenization/split.py --input tokens --output split --validation 0.01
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
