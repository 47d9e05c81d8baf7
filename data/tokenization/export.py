"""Write tokens as JSON lines or Parquet with input_ids, labels and position_ids, or in Megatron's format.

python data/tokenization/export.py --input packed --output rows.jsonl
python data/tokenization/export.py --input tokens --format megatron --output megatron

Rows have no padding. labels are -100 at each document's first token and at masked tokens. TRL finds a row's documents
by seq_lengths. attention_mask is refused for packed rows, since transformers then stops separating their documents.
Megatron's format takes token stores and halves of splits, but no packed rows, and no conversations, for it has no mask.
Rehydrated rows are written with all their copies.
"""

import runpy
from pathlib import Path

if not __package__:
    runpy.run_path(str(Path(__file__).resolve().parents[2] / "shared/checkout.py"))

from llm_foundry.shared import flags
from llm_foundry.shared.cli import Args, Parser, script
from llm_foundry.shared.utils.errors import UserError


def build_parser() -> Parser:
    parser = Parser(__file__, __doc__)
    flags.add_token_input_flag(parser, "token stores, halves of splits or packed folders")
    flags.add_output_flags(parser, "a .jsonl, .jsonl.gz or .parquet file, or for Megatron a folder")
    what = "rows for transformers and TRL, or Megatron's tokens.bin and tokens.idx"
    parser.add_argument("--format", choices=["rows", "megatron"], default="rows", help=what)
    columns = ["seq_lengths", "assistant_masks", "attention_mask"]
    parser.add_argument("--more-columns", nargs="+", choices=columns, default=[], help="Parquet always has the first")
    flags.add_task_flags(parser, one_task=True)
    return parser


@script(build_parser, extra="data")
def main(args: Args) -> None:
    from llm_foundry.data.tokenization.stores.exporting import export, export_megatron

    if args.format == "rows":
        export(args.input, args.output_options, args.more_columns)
    elif args.more_columns:
        raise UserError("Megatron's format has no --more-columns.")
    else:
        export_megatron(args.input, args.output_options)


if __name__ == "__main__":
    main()
