"""The flags that convert.py and stratify.py share."""

import argparse

from llm_foundry.shared import flags
from llm_foundry.shared.utils.units import parse_count_or_share, parse_memory, parse_token_count


def proper_share(text: str) -> float:
    if (share := parse_count_or_share(text)) >= 1:
        raise argparse.ArgumentTypeError(f"'{text}' is not a share below 1, such as 0.05 or 5%")
    return share


def add_conversion_flags(parser: argparse.ArgumentParser) -> None:
    flags.add_input_flags(parser, expects="any")
    flags.add_output_flags(parser, "folder for the records", rejects=True, appends=True, urls=True)
    add = parser.add_argument
    add("--format", choices=["jsonl", "parquet"], default="jsonl", help="of the records")
    add("--shard-size", type=parse_memory, metavar="SIZE", help="join and cut the records into files of such as 2G")
    add("--shard-tokens", type=parse_token_count, metavar="N", help="or into files of at most N tokens, such as 300m")
    flags.add_token_count_flag(parser)
    add("--pdf", action="store_true", help="read the input's PDF files, each as one record, and no others")
    add("--sample", type=proper_share, metavar="SHARE", help="keep only this share, such as 5%%, drawn by the text")
    what = "raise that share, up to 5%%, to draw about N records of the first input"
    add("--min-sample", type=flags.at_least(0), default=0, metavar="N", help=what)
    flags.add_seed_flag(parser, "that sample")
    shipped = "add_uuid, answered, min_score, mistakes, reasoning, solutions, solved or with_passage"
    add("--parser", metavar="FILE.py", help=f"with parse(row, config); or {shipped}")
    add("--parser-config", metavar="JSON|FILE", help="its settings")
    flags.add_task_flags(parser)
