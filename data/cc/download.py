"""Download archives of a Common Crawl, or only the pages in some languages. It resumes, and verifies what it gets.

python data/cc/download.py --crawl CC-MAIN-2025-30 --files 10 --output warc
python data/cc/download.py --crawl CC-MAIN-2025-30 --language bn --output warc-bengali

Each file's length and each record's checksum are verified. An archive that arrives damaged three times stops the run.
With --append, only new archives are fetched.

With --language, the route `ranges` makes one request for each page, or for pages within 256 KiB of each other. The
route `archives` makes one for each archive, from its first wanted page to its last. Both give the same files, and
either continues the other's work. A refused download keeps its scan of the index's 300 files. The index labels pages by
CLD2, whose wider codes bring neighbours along: Bhojpuri, Magahi and Maithili are bih, Twi is aka, and Mandarin is zho.
"""

import runpy
from pathlib import Path

if not __package__:
    runpy.run_path(str(Path(__file__).resolve().parents[2] / "shared/checkout.py"))

from llm_foundry.data.cc.pages.flags import add_crawl_flags, add_download_only_flag
from llm_foundry.shared import flags
from llm_foundry.shared.cli import Args, Parser, script
from llm_foundry.shared.utils.errors import UserError


def build_parser() -> Parser:
    parser = Parser(__file__, __doc__)
    add_crawl_flags(parser, required=True, kinds=["warc", "wet", "robotstxt"])
    parser.add_argument("--skip-damaged", action="store_true", help="count an archive that stays damaged, and go on")
    add_download_only_flag(parser)
    flags.add_output_flags(parser, "folder for the archives", appends=True, urls=True)
    add = parser.add_argument_group("by language", "--files and --start then count the index's 300 files.").add_argument
    add("--language", nargs="+", help="fetch only the records that the crawl's index lists under these")
    add("--any-rank", action="store_true", help="also pages on which the language is the second or third")
    add("--route", choices=["ranges", "archives"], help="a request for each page, or each archive; else the quicker")
    what = "refuse a download that would take longer"
    parser.add_argument("--max-hours", type=flags.positive_number, default=168, metavar="N", help=what)
    flags.add_task_flags(parser)
    return parser


@script(build_parser, extra="data", own_download=True)
def main(args: Args) -> None:
    from llm_foundry.data.cc.crawl.costs import DownloadBudget
    from llm_foundry.data.cc.crawl.paths import CrawlOptions
    from llm_foundry.data.cc.crawl.stage import LanguageSelection, download_archives, download_language

    crawl, budget, out = args.options(CrawlOptions), args.options(DownloadBudget), args.output_options
    if args.language and args.skip_damaged:
        raise UserError("--skip-damaged is for whole archives. --language counts damaged records without it.")
    if args.route and not args.language:
        raise UserError("--route is for --language.")
    if args.language:
        download_language(crawl, args.options(LanguageSelection), budget, out, args.task_options)
    else:
        download_archives(crawl, budget, out, args.task_options, args.skip_damaged)


if __name__ == "__main__":
    main()
