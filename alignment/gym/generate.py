"""Write verifiable tasks, each with a solution, for GRPO or for assessing a model.

python alignment/gym/generate.py --language pt --count 10000 --seed 1 --output gym/train
python alignment/gym/generate.py --language pt --count 500 --split test --task addition --difficulty 1 --output gym/test
"""

import runpy
from pathlib import Path

if not __package__:
    runpy.run_path(str(Path(__file__).resolve().parents[2] / "shared/checkout.py"))

from llm_foundry.shared import flags
from llm_foundry.shared.cli import Args, Parser, script


def build_parser() -> Parser:
    parser = Parser(__file__, __doc__)
    add, count, levels = parser.add_argument, flags.at_least(1), [1, 2, 3, 4, 5]
    flags.add_language_flag(parser)
    add("--count", type=count, required=True, metavar="N", help="rows to write")
    flags.add_seed_flag(parser, "the rows")
    flags.add_output_flags(parser, "folder for the rows", urls=True)
    add("--format", choices=["jsonl", "json"], default="jsonl", help="gzipped JSON lines, or plain JSON arrays")
    add("--task", nargs="+", metavar="NAME", help="tasks or families from docs/gym-gallery.md; all if not given")
    add("--difficulty", nargs="+", type=int, choices=levels, default=levels, metavar="N", help="from 1 to 5")
    add("--split", choices=["train", "test"], default="train", help="they share no prompt, whatever the seeds")
    add("--thinking", action="store_true", help="ask for reasoning in <think> tags, and check that it is there")
    add("--soft", action="store_true", help="tolerate one sentence or 10%% of the words, and single-newline paragraphs")
    add("--list-words", type=flags.at_least(6), metavar="N", help="of a word list; else 10 to 500, by difficulty")
    sizes = "of a haystack, or several for a curve over length; by difficulty if not given"
    add("--haystack-tokens", nargs="+", type=flags.at_least(50), metavar="N", help=sizes)
    flags.add_token_count_flag(parser)
    add = parser.add_argument_group("your own material, in any format that other scripts take as --input").add_argument
    add("--documents", nargs="+", metavar="INPUT", help="texts to hide the needles in")
    add("--text-key", default="text", metavar="KEY", help="the field that holds a document's text")
    add(
        "--bank",
        nargs="+",
        metavar="INPUT",
        help="questions whose answers are numbers or formulas, for the task question_bank",
    )
    add("--question-key", default="question", metavar="KEY", help="the field that holds a question")
    add("--answer-key", default="answer", metavar="KEY", help="the answer, or a worked solution that ends in it")
    add("--whole-bank", action="store_true", help="use every question, since the bank is one split already")
    add("--encoding", type=flags.encoding, default=flags.AUTO, help="of files without a byte-order mark")
    add("--subset", help="of a Hub data set")
    add("--input-split", metavar="SPLIT", help="of a Hub data set or a saved one; train if not given")
    add("--download-only", action="store_true", help="fetch what this command needs offline, then stop")
    return parser


@script(build_parser, extra="trl", own_download=True)
def main(args: Args) -> None:
    from llm_foundry.alignment.gym.generation.resources import ResourceOptions
    from llm_foundry.alignment.gym.generation.stage import GymOptions, generate_rows

    generate_rows(args.options(GymOptions), args.options(ResourceOptions), args.output_options)


if __name__ == "__main__":
    main()
