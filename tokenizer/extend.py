"""Add tokens for a new language to a model's BPE tokenizer, by continuing its training. The old ids stay.

python tokenizer/extend.py --tokenizer HuggingFaceTB/SmolLM2-135M-Instruct --input hindi --add 8000 --output tok
python tokenizer/extend.py --tokenizer model --input hindi --replay english --add 8000 --prune 8000 --output tok
"""

import runpy
from pathlib import Path

if not __package__:
    runpy.run_path(str(Path(__file__).resolve().parents[1] / "shared/checkout.py"))

from llm_foundry.shared import flags
from llm_foundry.shared.cli import Args, Parser, script
from llm_foundry.shared.utils.units import parse_memory
from llm_foundry.tokenizer.extension.options import ExtensionOptions


def build_parser() -> Parser:
    parser = Parser(__file__, __doc__)
    flags.add_input_flags(parser, expects="either")
    flags.add_output_flags(parser, "folder that AutoTokenizer will load", rejects=True)
    add = parser.add_argument
    add("--tokenizer", required=True, metavar="MODEL", help="a model's or a tokenizer's folder, or its name on the Hub")
    add("--add", type=flags.at_least(1), required=True, metavar="N", help="new tokens; fewer if the text is too short")
    add("--replay", nargs="+", metavar="IN", help="text in the old languages, whose tokens are to stay as they are")
    what = "remove this many tokens that neither text uses, and give their ids to new ones; needs --replay"
    add("--prune", type=flags.at_least(0), default=0, metavar="N", help=what)
    what = "keep vowel signs in their words, if the tokenizer cuts them off; auto only if llama.cpp can still read it"
    add("--repair-split", choices=["auto", "always", "never"], default=ExtensionOptions.repair_split, help=what)
    what = "how often a new token must occur in the sample"
    add("--min-frequency", type=flags.at_least(1), default=ExtensionOptions.min_frequency, metavar="N", help=what)
    what = "the most text to use of --input, and of --replay"
    add("--sample-size", type=parse_memory, default="256M", metavar="SIZE", help=what)
    flags.add_seed_flag(parser, "the sample")
    flags.add_task_flags(parser, one_task=True)
    return parser


@script(build_parser, extra="tokenizer", check=lambda args: args.options(ExtensionOptions), own_download=True)
def main(args: Args) -> None:
    from llm_foundry.tokenizer.extension.stage import download, extend_tokenizer

    if args.download_only:
        download(args.input_options, args.options(ExtensionOptions))
    else:
        extend_tokenizer(args.input_options, args.output_options, args.task_options, args.options(ExtensionOptions))


if __name__ == "__main__":
    main()
