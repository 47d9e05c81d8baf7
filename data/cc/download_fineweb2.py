"""Download a language's clean text from FineWeb-2: all of it, or a portion that is spread over the whole. It resumes.

python data/cc/download_fineweb2.py --language bn --output fineweb2
python data/cc/download_fineweb2.py --language pt --size 4M --output sample

A record keeps its id, and its other columns become metadata, such as dump (the crawl), url, date, language_score and
minhash_cluster_size. The test split and the _removed subset are left out. A portion is whole row groups from up to
1,000 evenly spaced ranges, and the same --size gives the same documents. An output keeps to the commit that it began
with, until you give another --revision and --overwrite. A restart repeats at most 128 MiB for each worker, of which
there are at most 16 by default.
"""

import runpy
from pathlib import Path

if not __package__:
    runpy.run_path(str(Path(__file__).resolve().parents[2] / "shared/checkout.py"))

from llm_foundry.data.cc.pages.flags import add_download_only_flag
from llm_foundry.data.filters.personal.flags import MaskOptions, add_mask_flags
from llm_foundry.shared import flags
from llm_foundry.shared.cli import Args, Parser, script
from llm_foundry.shared.utils.units import parse_memory


def build_parser() -> Parser:
    parser = Parser(__file__, __doc__)
    flags.add_language_flag(parser)
    what = "about how much Parquet to fetch of a larger subset; its text is two to four times as large"
    parser.add_argument("--size", type=parse_memory, default="50G", help=what)
    parser.add_argument("--revision", help="a branch, tag or commit; if not given, the output's own, or else main")
    add_download_only_flag(parser)
    flags.add_output_flags(parser, "folder for the records", urls=True)
    add_mask_flags(parser)
    flags.add_task_flags(parser)
    return parser


@script(build_parser, extra="data", own_download=True)
def main(args: Args) -> None:
    from llm_foundry.data.cc.published.stage import SubsetOptions, download_subset

    download_subset(args.options(SubsetOptions), args.options(MaskOptions), args.output_options, args.task_options)


if __name__ == "__main__":
    main()
