"""Remove documents with the same text or URL as an earlier one. The earlier input wins.

python data/filters/exact.py --input wikipedia books.jsonl web --output distinct
python data/filters/exact.py --input fineweb2 web --output pages --by url

A record without a URL is kept under --by url, and counted as without_url. Every record gets exact_cluster_id: the kept
document's position in the input, or -1 if an --against output has it. Counts from an earlier run add up, so --by text
may follow --by url. The output stores 32 bytes for each document read. To be joined, an output must be local, given
whole, and made --by the same.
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
    flags.add_output_flags(parser, "folder for the kept and the removed records", rejects=True, appends=True, urls=True)
    parser.add_argument("--by", choices=["text", "url"], default="text", help="what duplicates have in common")
    parser.add_argument("--url-key", default="url", metavar="KEY", help="the field that holds the URL")
    flags.add_against_flag(parser, "of this script")
    flags.add_source_flag(parser)
    flags.add_task_flags(parser)
    return parser


@script(build_parser, extra="data", own_download=True)
def main(args: Args) -> None:
    from llm_foundry.data.filters.repeats.documents import ExactSettings, remove_copies

    reading, out, tasks = args.input_options, args.output_options, args.task_options
    remove_copies(reading, out, tasks, args.options(ExactSettings), args.against or [], args.source)


if __name__ == "__main__":
    main()
