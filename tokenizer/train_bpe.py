"""Train a byte-level BPE tokenizer, which decodes any text back exactly.

python tokenizer/train_bpe.py --input unique --output tok --vocab-size 32000
python tokenizer/train_bpe.py --input hindi english --weights 3 1 --output tok --chat-template hybrid
"""

import runpy
from functools import partial
from pathlib import Path

if not __package__:
    runpy.run_path(str(Path(__file__).resolve().parents[1] / "shared/checkout.py"))

from llm_foundry.shared.cli import Args, Parser, script
from llm_foundry.shared.stages.fingerprint import settings_of
from llm_foundry.tokenizer.vocabulary.options import TokenizerOptions, add_tokenizer_flags


def build_parser() -> Parser:
    parser = Parser(__file__, __doc__)
    add_tokenizer_flags(parser, sample_size="4G")
    parser.add_argument(
        "--split-pattern",
        choices=["qwen35", "keep-joiners"],
        default="qwen35",
        help="keep-joiners does not cut words at U+200C and U+200D, but llama.cpp and fast encoders do not know it",
    )
    return parser


@script(build_parser, extra="tokenizer")
def main(args: Args) -> None:
    from llm_foundry.tokenizer.vocabulary.bpe import BpeOptions, train_bpe
    from llm_foundry.tokenizer.vocabulary.training import train_tokenizer

    kind, options = args.options(BpeOptions), args.options(TokenizerOptions)
    reading, out, tasks = args.input_options, args.output_options, args.task_options
    train_tokenizer(partial(train_bpe, kind), settings_of(kind), reading, out, tasks, options, args.push_to_hub)


if __name__ == "__main__":
    main()
