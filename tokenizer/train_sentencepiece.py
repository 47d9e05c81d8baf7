"""Train a SentencePiece tokenizer, and save it for transformers too, with the same ids.

python tokenizer/train_sentencepiece.py --input unique --output tok --vocab-size 32000 --model-type unigram
"""

import runpy
from pathlib import Path

if not __package__:
    runpy.run_path(str(Path(__file__).resolve().parents[1] / "shared/checkout.py"))

from llm_foundry.shared import flags
from llm_foundry.shared.cli import Args, Parser, script
from llm_foundry.shared.stages.fingerprint import settings_of
from llm_foundry.tokenizer.vocabulary.options import TokenizerOptions, add_tokenizer_flags


def build_parser() -> Parser:
    parser = Parser(__file__, __doc__)
    add_tokenizer_flags(parser, sample_size="500M")
    add = parser.add_argument
    add("--model-type", choices=["bpe", "unigram"], default="bpe", help="SentencePiece's")
    add("--nfkc", action="store_true", help="normalise, so that decoding no longer gives every text back")
    add("--character-coverage", type=flags.share, default=0.9999, metavar="SHARE", help="rarer characters become bytes")
    return parser


@script(build_parser, extra="tokenizer")
def main(args: Args) -> None:
    from llm_foundry.tokenizer.vocabulary.sentence_pieces import SentencePieceOptions, SentencePieceTrainer
    from llm_foundry.tokenizer.vocabulary.training import train_tokenizer

    kind = args.options(SentencePieceOptions)
    trainer, options = SentencePieceTrainer(kind), args.options(TokenizerOptions)
    reading, out, tasks = args.input_options, args.output_options, args.task_options
    train_tokenizer(trainer, settings_of(kind), reading, out, tasks, options, args.push_to_hub)


if __name__ == "__main__":
    main()
