"""Turn any input into standard records, as JSON lines or Parquet, and through a parser of your own if you like.

python data/formatting/convert.py --input texts.csv --text-key body --output records
python data/formatting/convert.py --input scored --output good --parser min_score --parser-config '{"minimum": 3}'
python data/formatting/convert.py --input unique --output shards --format parquet --shard-size 2G
python data/formatting/convert.py --input unique --output held-out --sample 0.1
python data/formatting/convert.py --input papers/ --pdf --output records
python data/formatting/convert.py --input chats.jsonl --parser reasoning --output thoughts

Conversations, and rows with prompt or chosen, keep their own fields. Records outside a --sample are counted and not
stored. --min-sample raises the share to 5% at most, by the size of the first input. So with --append, give the
manifest's sample as --sample instead.
"""

import runpy
from pathlib import Path

if not __package__:
    runpy.run_path(str(Path(__file__).resolve().parents[2] / "shared/checkout.py"))

from llm_foundry.data.formatting.conversion.flags import add_conversion_flags
from llm_foundry.shared.cli import Args, Parser, script


def build_parser() -> Parser:
    parser = Parser(__file__, __doc__)
    add_conversion_flags(parser)
    return parser


@script(build_parser, extra="data")
def main(args: Args) -> None:
    from llm_foundry.data.formatting.conversion.stage import ConversionOptions, convert_records

    convert_records(args.input_options, args.output_options, args.task_options, args.options(ConversionOptions))


if __name__ == "__main__":
    main()
