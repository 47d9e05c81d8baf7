"""Sort records into one subset for each value of a field.

python data/formatting/stratify.py --input scored --output by-score --by int_score

There may be 2,500 values. Unusual characters are percent-encoded, and a record without the field is rejected as
no_value.
"""

import runpy
from pathlib import Path

if not __package__:
    runpy.run_path(str(Path(__file__).resolve().parents[2] / "shared/checkout.py"))

from llm_foundry.data.formatting.conversion.flags import add_conversion_flags
from llm_foundry.shared.cli import Args, Parser, script


def build_parser() -> Parser:
    parser = Parser(__file__, __doc__)
    parser.add_argument("--by", required=True, metavar="KEY", help="a field of the record or of its metadata")
    add_conversion_flags(parser)
    return parser


@script(build_parser, extra="data")
def main(args: Args) -> None:
    from llm_foundry.data.formatting.conversion.stage import ConversionOptions, convert_records

    convert_records(args.input_options, args.output_options, args.task_options, args.options(ConversionOptions))


if __name__ == "__main__":
    main()
