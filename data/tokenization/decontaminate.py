"""Remove the texts and conversations that hold an item of a benchmark, from records or from a token store.

python data/tokenization/decontaminate.py --input unique --output clean --against gsm8k my-test.jsonl
python data/tokenization/decontaminate.py --input tokens --tokenizer tok --output clean-tokens --against my-test.jsonl

A rejected record's metadata names the benchmark, its item and the words. Without --against-keys, all text fields are
searched for, except ids and those named like url, source, license, subject, category, title, role or metadata. A CSV
file needs the flag unless it has a column text, question, instruction or prompt. So as not to reject clean text, these
are not searched for:

- items under --min-words or 20 bytes of letters, and answer options shorter than the window
- short items that consist only of their benchmark's frequent words
- passages that five items of one benchmark share, unless they are a whole long field
- passages that are mostly numbers or repeated words

Two Chinese or Japanese characters count as a word, or five of Thai, Lao, Khmer or Burmese. --allow-substitution needs a
match of eight words. In a token store, a text's windows go together, and what became the unknown token is not found.
"""

import runpy
from pathlib import Path

if not __package__:
    runpy.run_path(str(Path(__file__).resolve().parents[2] / "shared/checkout.py"))

from llm_foundry.shared import flags
from llm_foundry.shared.cli import Args, Parser, script


def build_parser() -> Parser:
    parser = Parser(__file__, __doc__)
    flags.add_input_flags(parser, expects="any")
    flags.add_output_flags(parser, "folder for the kept and the removed records", rejects=True, appends=True, urls=True)
    add = parser.add_argument
    what = "files, hf://datasets/OWNER/NAME, lm-eval tasks"
    add("--against", nargs="+", required=True, metavar="BENCHMARK", help=what)
    add("--against-keys", nargs="+", metavar="KEY", help="an item's fields to look for; else all that hold text")
    add("--against-subset", metavar="NAME", help="of Hub data sets")
    add("--against-split", default="test", metavar="NAME", help="of Hub data sets")
    add("--include-path", type=flags.local_path, metavar="FOLDER", help="more task definitions for lm-eval")
    add("--window", type=int, choices=range(8, 33), default=13, metavar="8-32", help="words in a row that must match")
    add("--min-words", type=flags.at_least(2), default=6, metavar="N", help="a shorter item is not looked for")
    add("--allow-substitution", action="store_true", help="also match a run with one word replaced")
    add("--remove-copies", action="store_true", help="also reject a record that is an item's whole text, however short")
    add("--tokenizer", help="if --input is token stores, the one that made them")
    flags.add_task_flags(parser)
    return parser


@script(build_parser, extra="data", own_download=True)
def main(args: Args) -> None:
    from llm_foundry.data.tokenization.contamination.benchmarks import AgainstOptions
    from llm_foundry.data.tokenization.contamination.stage import MatchOptions, decontaminate

    against, matching = args.options(AgainstOptions), args.options(MatchOptions)
    decontaminate(args.input_options, args.output_options, args.task_options, against, matching, args.tokenizer)


if __name__ == "__main__":
    main()
