"""The flags of the scripts that apply the precision filter."""

import argparse
from dataclasses import dataclass
from pathlib import Path

from llm_foundry.shared import flags


@dataclass(frozen=True)
class PrecisionOptions:
    """Whether to filter by word lists, and where the user's are."""

    precision_filter: bool = True
    word_list: Path | None = None
    thresholds: Path | None = None
    allow_list_losses: bool = False


def add_precision_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("precision filter").add_argument
    what = "filter by word list: FineWeb-2's for 508 languages, downloaded once, or one in --thresholds"
    add("--precision-filter", action=argparse.BooleanOptionalAction, default=True, help=what)
    add("--word-list", type=flags.local_path, metavar="PATH", help="your own, a word a line, or a folder of them")
    add("--allow-list-losses", action="store_true", help="finish even if a list rejects more than it keeps")
