"""Extract the main text of web pages, and sort it by language.

python data/cc/extract.py --input warc/ --output texts
python data/cc/extract.py --crawl CC-MAIN-2025-30 --kind wet --files 100 --language pt --output texts

It writes data/LANGUAGE/, or data/ for a single --language. For the precision filter, run language.py on the result.
"""

import runpy
from pathlib import Path

if not __package__:
    runpy.run_path(str(Path(__file__).resolve().parents[2] / "shared/checkout.py"))

from llm_foundry.data.cc.pages.flags import add_archive_flags, read_archive_flags
from llm_foundry.shared import flags
from llm_foundry.shared.cli import Args, Parser, script


def build_parser() -> Parser:
    parser = Parser(__file__, __doc__)
    add_archive_flags(parser)
    flags.add_output_flags(parser, "folder for the records", rejects=True, appends=True, urls=True, sample=True)
    flags.add_languages_flag(parser, required=False)
    flags.add_identifier_flags(parser, "the first if not given", "0.65 if not given")
    flags.add_token_count_flag(parser)
    flags.add_task_flags(parser)
    return parser


@script(build_parser, extra="data", own_download=True)
def main(args: Args) -> None:
    from llm_foundry.data.cc.pages.extraction import ExtractionOptions, extract
    from llm_foundry.data.cc.pages.pipeline import PageOptions

    pages, options = args.options(PageOptions), args.options(ExtractionOptions)
    extract(read_archive_flags(args), args.output_options, args.task_options, pages, options)


if __name__ == "__main__":
    main()
