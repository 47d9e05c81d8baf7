"""Train a byte-level BPE tokenizer, which decodes any text back exactly.

python tokenizer/train_bpe.py --input unique --output tok --vocab-size 32000
"""

import runpy
from pathlib import Path

if not __package__:
    runpy.run_path(str(Path(__file__).resolve().parents[1] / "shared/checkout.py"))

from llm_foundry.shared import flags
from llm_foundry.shared.cli import Parser, script
from llm_foundry.shared.launching.single_job import sent_to_slurm


def build_parser() -> Parser:
    parser = Parser(__file__, __doc__)
    flags.add_input_flags(parser)
    flags.add_output_flags(parser, "folder that AutoTokenizer will load", rejects=True)
    parser.add_argument(
        "--vocab-size", type=flags.at_least(1), default=32_000, metavar="N", help="special tokens included"
    )
    parser.add_argument("--allow-smaller", action="store_true", help="accept fewer tokens where the text is too short")
    flags.add_task_flags(parser, one_task=True)
    return parser


@script(extra="tokenizer")
def main(argv: list[str] | None = None) -> None:
    args = build_parser().parse(argv)
    if sent_to_slurm(args):
        return
    from llm_foundry.tokenizer.vocabulary.bpe import train_bpe

    train_bpe(
        flags.options(flags.InputOptions, args),
        flags.options(flags.OutputOptions, args),
        flags.options(flags.TaskOptions, args),
        args.vocab_size,
        args.allow_smaller,
    )


if __name__ == "__main__":
    main()
