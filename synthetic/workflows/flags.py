"""The flags of the scripts that fill a prompt from each record."""

from llm_foundry.shared import flags
from llm_foundry.shared.cli import Parser


def add_prompt_flags(parser: Parser) -> None:
    add, count = parser.add_argument, flags.at_least(1)
    add("--prompt", default="{text}", metavar="TEMPLATE", help="{NAME} is a column, and other braces are text")
    add("--fill", nargs="+", metavar="NAME=VALUE", help="a value for {NAME} that all records share")
    add("--keep-columns", nargs="+", metavar="KEY", help="the input's columns to keep as metadata; all if not given")
    add("--samples", type=count, default=1, metavar="N", help="results for each prompt, each with its own seed")
    add("--max-input-tokens", type=count, default=8192, metavar="N", help="in the text of one prompt")
