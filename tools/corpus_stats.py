"""Show a corpus on one page that needs no network, with each filter's threshold and the documents on both sides.

python tools/corpus_stats.py --input clean --language pt --output stats
python tools/corpus_stats.py --input unique --compare raw --language pt --output stats

The thresholds are those of --thresholds, or else of the input's or compared stage's manifest, or else the published
ones. Of two inputs where one was made directly from the other, the earlier is compared and not added. The rejected
records of one local stage are read too. If it saved only a sample of those, they are weighted up, and are not random.
Memory grows with --sample and not with the corpus. A table counts 200,000 names exactly, and lists the 100 commonest.
"""

import runpy
from pathlib import Path

if not __package__:
    runpy.run_path(str(Path(__file__).resolve().parents[1] / "shared/checkout.py"))

from llm_foundry.shared import flags
from llm_foundry.shared.cli import Args, Parser, script
from llm_foundry.shared.words.preparation import prepare_splitters


def build_parser() -> Parser:
    parser = Parser(__file__, __doc__)
    add = parser.add_argument
    flags.add_input_flags(parser, expects="any")
    add("--compare", nargs="+", metavar="INPUT", help="another corpus to show beside it, such as an earlier stage")
    flags.add_output_flags(parser, "folder for report.html and stats.json")
    parser.set_defaults(keep_rejected="none")
    flags.add_language_flag(parser)
    flags.add_thresholds_flag(parser, "without it, those in the input's manifest, or else as in quality.py")
    add("--sample", type=flags.at_least(1), default=10_000, metavar="N", help="kept documents to measure")
    add("--excerpts", type=flags.at_least(0), default=3, metavar="N", help="on each side; 0 shows no document")
    flags.add_seed_flag(parser, "the sample")
    flags.add_task_flags(parser)
    return parser


@script(build_parser, extra="data", own_download=True, prepare=lambda args: prepare_splitters([args.language]))
def main(args: Args) -> None:
    from llm_foundry.tools.corpora.stats.stage import StatsOptions, write_stats

    write_stats(args.input_options, args.output_options, args.task_options, args.options(StatsOptions))


if __name__ == "__main__":
    main()
