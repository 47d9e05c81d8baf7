"""Put a new tokenizer on a trained model. Tokens that both have keep their embeddings.

    python merge/transplant.py --model OWNER/NAME --tokenizer tok --input texts --output transplanted
    python merge/transplant.py --model OWNER/NAME --tokenizer tok --output transplanted
    python merge/transplant.py --model OWNER/NAME --donor portuguese-model --output transplanted

With --tokenizer, a new token starts as the mean of its old pieces. With --donor, it starts as the mix of shared tokens
that orthogonal matching pursuit finds in the donor's embeddings. With --input, its rows are then learned from that
text, which makes a better start for training.
"""

import runpy
from pathlib import Path

if not __package__:
    runpy.run_path(str(Path(__file__).resolve().parents[1] / "shared/checkout.py"))

from llm_foundry.shared import flags
from llm_foundry.shared.cli import Args, Parser, script
from llm_foundry.shared.utils.errors import UserError


def build_parser() -> Parser:
    parser = Parser(__file__, __doc__)
    add, count = parser.add_argument, flags.at_least(1)
    add("--model", required=True, help="a folder, a checkpoint, or OWNER/NAME[@REVISION] on the Hub")
    add("--tokenizer", help="the new one: a folder or a name on the Hub")
    add("--donor", metavar="MODEL", help="instead of --tokenizer: a model that was trained with the new one")
    add("--k", type=count, default=64, metavar="N", help="with --donor: shared tokens in the mix for a new one")
    add("--pad-to-multiple-of", type=count, default=1, metavar="N", help="the embedding's rows")
    add("--keep-chat-template", action="store_true", help="the model's, whose markers then join the new vocabulary")
    flags.add_input_flags(parser, required=False, expects="either")
    add(
        "--passages",
        type=flags.at_least(64),
        default=32768,
        metavar="N",
        help="of --input to learn from, each of up to 64 tokens",
    )
    what = "in which the model runs to learn them; auto is bfloat16 where the hardware has it"
    add("--dtype", choices=["auto", "float32", "bfloat16"], default="auto", help=what)
    flags.add_seed_flag(parser, "the passages")
    flags.add_output_flags(parser, "folder for the model and its new tokenizer")
    return parser


def check_flags(args: Args) -> None:
    if bool(args.tokenizer) == bool(args.donor):
        raise UserError("Give either --tokenizer or --donor. A donor brings its own tokenizer.")


@script(build_parser, extra="merge", check=check_flags)
def main(args: Args) -> None:
    check_flags(args)
    from llm_foundry.merge.vocab_transfer.stage import TransplantOptions, transplant

    transplant(args.options(TransplantOptions), args.input_options if args.input else None, args.output_options)


if __name__ == "__main__":
    main()
