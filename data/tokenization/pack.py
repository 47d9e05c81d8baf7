"""Pack documents into rows for training. It writes an index, and copies no tokens unless you ask.

python data/tokenization/pack.py --input split/train --output packed --seq-len 2048
python data/tokenization/pack.py --input split/train --output rehydrated --seq-len 2048 --rehydrate

bfd holds an entry for each document in memory. concat streams, and cuts any document that crosses a row's end, so for
conversations it needs --overlong split. Both keep every token. The trainer shuffles the rows. With --rehydrate, no row
holds a document twice, and --max-tokens counts the repeats. The manifest's tokens include them, and unique_tokens do
not. N in --repeats is 0 to 100. Write --repeats=-1:2 if the first score is negative.
"""

import runpy
from dataclasses import replace
from pathlib import Path

if not __package__:
    runpy.run_path(str(Path(__file__).resolve().parents[2] / "shared/checkout.py"))

from llm_foundry.shared import flags
from llm_foundry.shared.cli import Args, Parser, script
from llm_foundry.shared.utils.units import parse_token_count


def build_parser() -> Parser:
    parser = Parser(__file__, __doc__)
    flags.add_token_input_flag(parser, "token stores, or halves of splits")
    flags.add_output_flags(parser, "folder for the index")
    parser.add_argument("--seq-len", type=flags.at_least(2), required=True, metavar="N", help="tokens in a row")
    what = "best-fit decreasing cuts only documents longer than a row; concat fills every row"
    parser.add_argument("--strategy", choices=["bfd", "concat"], default="bfd", help=what)
    add = parser.add_argument
    add("--overlong", choices=["drop", "split"], help="for conversations longer than a row; drop if not given")
    add("--max-tokens", type=parse_token_count, metavar="N", help="take only the first documents, up to such as 5.3b")
    add("--materialize", action="store_true", help="write a shuffled copy of the rows, which needs no other folder")
    flags.add_seed_flag(parser, "the order of that copy")
    add = parser.add_argument_group("rehydration").add_argument
    add("--rehydrate", action="store_true", help="repeat documents by cluster size, with FineWeb-2's general weights")
    add("--language", help="take FineWeb-2's weights for this language instead, which are downloaded once")
    add("--max-repeats", type=int, choices=range(3, 11), metavar="3-10", help="of those weights; 10 if not given")
    add("--download-only", action="store_true", help="fetch those weights for offline nodes, then stop")
    add("--repeats", metavar="SCORE:N,…", help="a table of your own: from each score up, N times; such as 1:1,2:3,50:1")
    add("--score-key", default="minhash_cluster_size", metavar="KEY", help="or one of encode.py --keep-scores")
    flags.add_task_flags(parser, one_task=True)
    return parser


def check(args: Args) -> None:
    from llm_foundry.data.tokenization.stores.rehydration import RehydrationOptions

    args.options(RehydrationOptions).check(args.input)


def prepare(args: Args) -> list[str]:
    from llm_foundry.data.tokenization.stores.rehydration import RehydrationOptions

    check(args)
    args.options(RehydrationOptions).load_table()
    return []


@script(build_parser, extra="data", check=check, prepare=prepare, own_download=True)
def main(args: Args) -> None:
    from llm_foundry.data.tokenization.stores.packing import PackOptions, pack
    from llm_foundry.data.tokenization.stores.rehydration import RehydrationOptions

    options = replace(args.options(PackOptions), rehydration=args.options(RehydrationOptions))
    if not args.download_only:
        pack(args.input, args.output_options, options)


if __name__ == "__main__":
    main()
