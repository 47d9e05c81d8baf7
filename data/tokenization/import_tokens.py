"""Make a token store from Parquet, Arrow or JSON lines with input_ids, or datatrove's, Megatron's or OLMo's files.

python data/tokenization/import_tokens.py --input rows.parquet --tokenizer tok --output tokens

A folder is read with its subfolders, and refused if it mixes formats, or if only some of its paths have a word such as
val or test. Of a saved DatasetDict, only train is read. A line of JSON may have 32 MiB. With several masks, a token is
trained on if all say so, and pack.py treats a document with masked tokens as a conversation. The trainer's shuffle
follows the fingerprint, so the rows come in another order than after encode.py.
"""

import argparse
import runpy
from pathlib import Path

if not __package__:
    runpy.run_path(str(Path(__file__).resolve().parents[2] / "shared/checkout.py"))

from llm_foundry.shared import flags
from llm_foundry.shared.cli import Args, Parser, script


def build_parser() -> Parser:
    parser = Parser(__file__, __doc__)
    add, switch = parser.add_argument, argparse.BooleanOptionalAction
    add("--input", nargs="+", required=True, help="files, folders or globs: .parquet, .arrow, .jsonl, .ds, .bin, .npy")
    flags.add_output_flags(parser, "folder for the token store")
    add("--tokenizer", required=True, help="the one that made the ids: a folder, or a name on the Hub")
    what = "what separates documents; auto takes an index, lengths or position ids, and else EOS"
    add("--boundaries", choices=["auto", "eos", "bos", "rows"], default="auto", help=what)
    add("--eos-token-id", type=flags.at_least(0), metavar="ID", help="what ends a document; else the tokenizer's")
    add("--pad-token-id", type=flags.at_least(0), metavar="ID", help="what fills up a row; else the tokenizer's")
    add("--eos", action=switch, default=True, help="refuse a file in which EOS never occurs")
    add("--round-trip", action=switch, default=True, help="refuse a file whose decoded text encodes to other ids")
    add("--show", type=flags.at_least(0), default=2, metavar="N", help="print the start of the first N documents")
    add("--download-only", action="store_true", help="fetch the tokenizer, then stop")
    flags.add_task_flags(parser)
    return parser


@script(build_parser, extra="data")
def main(args: Args) -> None:
    from llm_foundry.data.tokenization.imports.chunks import ImportOptions
    from llm_foundry.data.tokenization.imports.stage import import_tokens

    options = args.options(ImportOptions)
    import_tokens(args.input, args.tokenizer, args.output_options, args.task_options, options, args.show)


if __name__ == "__main__":
    main()
