"""From web archives to a clean corpus, by FineWeb-2's whole pipeline, for one or several languages in one pass.

python data/cc/fineweb2.py --input warc/ --output corpus --language pt
python data/cc/fineweb2.py --crawl CC-MAIN-2025-30 --output corpus --language hi bn --executor slurm

One language goes to data/, and several to data/LANGUAGE/. The metadata has source (the crawl), url, date, file_path,
language, language_score, language_alternatives (from a score of 0.01), the MinHash cluster, and license if the page
declares one. A sample of the rejected records is kept, without HTML. One --lid-model replaces both identifiers. A cycle
that is longer than a job stops between units, and the same command continues, also with more --files.
"""

import argparse
import runpy
from pathlib import Path

if not __package__:
    runpy.run_path(str(Path(__file__).resolve().parents[2] / "shared/checkout.py"))

from llm_foundry.data.cc.pages.flags import add_archive_flags, read_archive_flags
from llm_foundry.data.filters.identifying.flags import add_foreign_lines_flag
from llm_foundry.data.filters.personal.flags import MaskOptions, add_mask_flags
from llm_foundry.data.filters.precision.flags import PrecisionOptions, add_precision_flags
from llm_foundry.shared import flags
from llm_foundry.shared.cli import Args, Parser, script
from llm_foundry.shared.words.preparation import prepare_splitters


def build_parser() -> Parser:
    parser = Parser(__file__, __doc__)
    add_archive_flags(parser)
    flags.add_output_flags(parser, "folder for the corpus", rejects=True, appends=True, urls=True, sample=True)
    flags.add_languages_flag(parser)
    flags.add_thresholds_flag(parser)
    flags.add_identifier_flags(parser, "both in turn if not given", "the thresholds' if not given")
    parser.add_argument("--minhash", action=argparse.BooleanOptionalAction, default=True, help="remove near-duplicates")
    flags.add_against_flag(parser)
    flags.add_token_count_flag(parser)
    add_foreign_lines_flag(parser)
    add_precision_flags(parser)
    add_mask_flags(parser)
    flags.add_task_flags(parser)
    return parser


@script(build_parser, extra="data", own_download=True, prepare=lambda args: prepare_splitters(args.language))
def main(args: Args) -> None:
    from llm_foundry.data.cc.pages.corpus import CorpusOptions, build_corpus
    from llm_foundry.data.cc.pages.pipeline import PageOptions

    pages, options, masking = args.options(PageOptions), args.options(CorpusOptions), args.options(MaskOptions)
    lists = args.options(PrecisionOptions)
    build_corpus(read_archive_flags(args), args.output_options, args.task_options, pages, options, masking, lists)


if __name__ == "__main__":
    main()
