"""The flags that convert.py and stratify.py share."""

import argparse

from llm_foundry.shared import flags


def add_reshaping_flags(parser: argparse.ArgumentParser) -> None:
    flags.add_input_flags(parser, expects="any")
    flags.add_output_flags(parser, "folder for the records", rejects=True, appends=True, urls=True)
    add = parser.add_argument
    add("--format", choices=["jsonl", "parquet"], default="jsonl", help="of the records")
    add("--parser", metavar="FILE.py", help="a file with parse(row, config); or add_uuid or min_score")
    add("--parser-config", metavar="JSON|FILE", help="its settings")
    flags.add_task_flags(parser)
