"""Tidy chats and preference pairs for fine-tuning, drop the bad ones, and plot their lengths.

python data/filters/conversations.py --input chats.jsonl --output clean --drop all --tokenizer tok --max-length 4096

The faults of --drop, which in a pair looks at the prompt and the chosen answer:
  unfinished       the last message ends without closing punctuation, or inside a code block
  bad-fence        a code block's language is unknown to Pygments, or its name is broken in two
  translated-code  a statement begins with a keyword in Portuguese, Spanish, German, French, Hindi or Bengali,
                   by model-written word lists
  escapes          a Unicode escape stands outside code
  markers          an answer has #### 42, <<2+2=4>> or a chat marker
  loops            outside code, an answer repeats a word six times in a row or a phrase four times, has 30 words
                   of which under 15% are distinct, or has 12 words with the same ending
"""

import runpy
from pathlib import Path

if not __package__:
    runpy.run_path(str(Path(__file__).resolve().parents[2] / "shared/checkout.py"))

from llm_foundry.shared import flags
from llm_foundry.shared.cli import Args, Parser, script


def build_parser() -> Parser:
    parser = Parser(__file__, __doc__)
    flags.add_input_flags(parser, expects="conversations")
    flags.add_output_flags(parser, "folder for the kept and rejected records", rejects=True, appends=True, urls=True)
    add, count = parser.add_argument, flags.at_least(1)
    faults = ["all", "unfinished", "bad-fence", "translated-code", "escapes", "markers", "loops"]
    add("--drop", nargs="+", choices=faults, help="conversations with these faults")
    add("--language", nargs="+", help="whose words translated-code looks for; all that it knows if not given")
    add("--remove-system", action="store_true", help="take system turns out")
    add("--reasoning", choices=["inline", "remove"], help="put it into the answer between think tags, or take it out")
    what = "write tools, calls and results as text; only list the tools in the system turn; or drop what uses any"
    add("--tools", choices=["inline", "system", "drop"], help=what)
    flags.add_token_count_flag(parser)
    add("--min-length", type=count, metavar="N", help="tokens in all turns together, without a chat template")
    add("--max-length", type=count, metavar="N", help="counted likewise")
    add("--min-score", type=float, metavar="SCORE", help="drop those with a lower one, or none")
    add("--score-key", default="score", metavar="KEY", help="the field that holds it")
    flags.add_task_flags(parser)
    return parser


@script(build_parser, extra="data")
def main(args: Args) -> None:
    from llm_foundry.data.filters.chat.stage import ChatFilterOptions, filter_chats

    filter_chats(args.input_options, args.output_options, args.task_options, args.options(ChatFilterOptions))


if __name__ == "__main__":
    main()
