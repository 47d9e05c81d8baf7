"""Train a byte-level BPE tokenizer, which decodes any text back exactly.

python tokenizer/train_bpe.py --input unique --output tok --vocab-size 32000
python tokenizer/train_bpe.py --input hindi english --weights 3 1 --output tok --chat-template hybrid
"""

import runpy
from pathlib import Path

if not __package__:
    runpy.run_path(str(Path(__file__).resolve().parents[1] / "shared/checkout.py"))

from llm_foundry.shared.cli import Args, Parser, script
from llm_foundry.tokenizer.vocabulary.options import TokenizerOptions, add_tokenizer_flags


def build_parser() -> Parser:
    parser = Parser(__file__, __doc__)
    add_tokenizer_flags(parser, sample_size="4G")
    return parser


@script(build_parser, extra="tokenizer")
def main(args: Args) -> None:
    from llm_foundry.tokenizer.vocabulary.bpe import train_bpe
    from llm_foundry.tokenizer.vocabulary.training import train_tokenizer

    reading, out, tasks = args.input_options, args.output_options, args.task_options
    train_tokenizer(train_bpe, {}, reading, out, tasks, args.options(TokenizerOptions), args.push_to_hub)


if __name__ == "__main__":
    main()
