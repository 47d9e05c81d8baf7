"""Remove near-duplicates by MinHash, keeping the first document of each cluster.

python data/filters/minhash.py --input clean --output unique --language pt
python data/filters/minhash.py --input unique-2024 unique-2025 --output all --language pt

minhash_cluster_id is the kept document's position in the input. An existing field of such a name gets _ appended. The
output stores 336 bytes for each document read. --append needs room for two copies of the files whose clusters grew, and
a new document that resembles two kept ones makes the later a duplicate. Outputs of this script and of fineweb2.py can
be joined if they are local, have the same settings, and are given whole or as OUT/data/LANGUAGE. --against needs
outputs in the same language.
"""

import runpy
from pathlib import Path

if not __package__:
    runpy.run_path(str(Path(__file__).resolve().parents[2] / "shared/checkout.py"))

from llm_foundry.shared import flags
from llm_foundry.shared.cli import Args, Parser, script
from llm_foundry.shared.words.preparation import prepare_splitters


def build_parser() -> Parser:
    parser = Parser(__file__, __doc__)
    flags.add_input_flags(parser)
    flags.add_output_flags(parser, "folder for the kept and the removed records", rejects=True, appends=True, urls=True)
    flags.add_language_flag(parser)
    flags.add_against_flag(parser)
    flags.add_source_flag(parser)
    what = "earlier outputs, whose signatures spare computing those of the same files"
    parser.add_argument("--reuse", nargs="+", type=flags.local_path, metavar="OUTPUT", help=what)
    count = flags.at_least(1)
    parser.add_argument("--n-grams", type=count, default=5, metavar="N", help="words in a shingle")
    parser.add_argument("--buckets", type=count, default=14, metavar="N", help="one match makes a duplicate")
    parser.add_argument("--hashes-per-bucket", type=count, default=8, metavar="N", help="more is stricter")
    flags.add_seed_flag(parser, "the hash functions", default=1)
    flags.add_task_flags(parser)
    return parser


@script(build_parser, extra="data", own_download=True, prepare=lambda args: prepare_splitters([args.language]))
def main(args: Args) -> None:
    from llm_foundry.data.filters.duplicates.signatures import MinhashSettings
    from llm_foundry.data.filters.duplicates.stage import remove_duplicates

    reading, out, tasks = args.input_options, args.output_options, args.task_options
    settings = args.options(MinhashSettings)
    remove_duplicates(reading, out, tasks, settings, args.against or [], args.reuse or [], args.source)


if __name__ == "__main__":
    main()
