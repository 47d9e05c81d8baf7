"""Remove the lines and long passages that an earlier document has too, such as cookie notices and menus.

python data/filters/passages.py --input unique --output trimmed --language pt

White space is ignored, and everything else must be equal. Only whole lines and sentences go, and in wrapped text each
line counts by itself. A Chinese or Japanese character, or a Korean syllable, counts as three letters. Each record gets
characters_removed, and a shortened one loses its token_count. One with no letter left is rejected as only_repeats.
"""

import runpy
from pathlib import Path

if not __package__:
    runpy.run_path(str(Path(__file__).resolve().parents[2] / "shared/checkout.py"))

from llm_foundry.shared import flags
from llm_foundry.shared.cli import Args, Parser, script


def build_parser() -> Parser:
    parser = Parser(__file__, __doc__)
    flags.add_input_flags(parser)
    flags.add_output_flags(parser, "folder for the records, without their repeats", rejects=True, urls=True)
    flags.add_language_flag(parser)
    what = "the shortest line to remove; a Chinese character counts as 3"
    parser.add_argument("--min-line-letters", type=flags.at_least(1), default=30, metavar="N", help=what)
    what = "the shortest run of sentences to remove from inside a line, or of short lines"
    parser.add_argument("--min-passage-letters", type=flags.at_least(1), default=150, metavar="N", help=what)
    flags.add_source_flag(parser)
    flags.add_task_flags(parser)
    return parser


@script(build_parser, extra="data", own_download=True)
def main(args: Args) -> None:
    from llm_foundry.data.filters.repeats.passages import PassageSettings, remove_passages

    reading, out, tasks = args.input_options, args.output_options, args.task_options
    remove_passages(reading, out, tasks, args.options(PassageSettings), args.source)


if __name__ == "__main__":
    main()
