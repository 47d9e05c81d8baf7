"""Reject the extracted documents whose sites opt out of AI training in a saved robots.txt or tdmrep.json.

python data/cc/robots.py --input fineweb2 --robots robots/ --output allowed
python data/cc/robots.py --input fineweb2 --robots robots/ --user-agents CCBot GPTBot --output allowed

A record without a URL, such as a book, is kept and counted as without_url. The count without_robots_txt is of the kept
records whose site had no saved file. --robots takes WARC files, and folders with those or with HOST/robots.txt,
HOST.txt or HOST/.well-known/tdmrep.json.
"""

import runpy
from pathlib import Path

if not __package__:
    runpy.run_path(str(Path(__file__).resolve().parents[2] / "shared/checkout.py"))

from llm_foundry.data.cc.pages.flags import OptOutOptions, add_robots_flags
from llm_foundry.shared import flags
from llm_foundry.shared.cli import Args, Parser, script


def build_parser() -> Parser:
    parser = Parser(__file__, __doc__)
    flags.add_input_flags(parser)
    flags.add_output_flags(parser, "folder for the kept and rejected records", rejects=True, appends=True, urls=True)
    add_robots_flags(parser, required=True)
    parser.add_argument("--url-key", default="url", metavar="KEY", help="the field that holds a document's URL")
    flags.add_task_flags(parser)
    return parser


@script(build_parser, extra="data")
def main(args: Args) -> None:
    from llm_foundry.data.cc.pages.robots_stage import apply_robots

    apply_robots(args.input_options, args.output_options, args.task_options, args.options(OptOutOptions), args.url_key)


if __name__ == "__main__":
    main()
