"""The flags that the scripts for web archives share."""

import argparse
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from llm_foundry.shared import flags
from llm_foundry.shared.cli import Args
from llm_foundry.shared.utils.errors import UserError

if TYPE_CHECKING:
    from llm_foundry.data.cc.pages.cycles import ArchiveSource

# Crawlers that collect for training, and names by which a site refuses it. Those for search alone are not among them.
AI_USER_AGENTS = (
    *("AI2Bot", "Amazonbot", "anthropic-ai", "Applebot-Extended", "Bytespider", "CCBot", "ClaudeBot"),
    *("cohere-training-data-crawler", "Google-Extended", "GPTBot", "Meta-ExternalAgent"),
)


@dataclass(frozen=True)
class OptOutOptions:
    """Which opt-outs to honour."""

    opt_outs: bool = True
    robots: list[Path] | None = None
    user_agents: Sequence[str] = AI_USER_AGENTS


def user_agent(text: str) -> str:
    if not re.fullmatch(r"[\w.-]+|\*", text):
        raise argparse.ArgumentTypeError(f"'{text}' is not one crawler's name, such as GPTBot")
    return text


def add_robots_flags(parser: Any, required: bool) -> None:
    what = "sites' saved robots.txt and tdmrep.json: WARC files, or folders of those or of HOST/robots.txt"
    parser.add_argument("--robots", nargs="+", type=flags.local_path, required=required, metavar="PATH", help=what)
    what = "a page is rejected if robots.txt disallows it for any of these"
    agents = list(AI_USER_AGENTS)
    parser.add_argument("--user-agents", nargs="+", type=user_agent, default=agents, metavar="NAME", help=what)


def add_crawl_flags(parser: Any, required: bool, kinds: Sequence[str] = ("warc", "wet")) -> None:
    add = parser.add_argument
    add("--crawl", required=required, metavar="NAME", help="of Common Crawl, such as CC-MAIN-2025-30")
    add("--kind", choices=kinds, default="warc", help="warc has whole pages, and wet Common Crawl's own plain text")
    add("--files", type=flags.at_least(1), metavar="N", help="only this many of the crawl's files")
    add("--start", type=flags.at_least(0), default=0, metavar="N", help="pass over this many of them")
    add("--server", default="https://data.commoncrawl.org", metavar="URL", help="or a mirror")
    add("--connections", type=flags.at_least(1), default=4, metavar="N", help="at once, of all tasks together")
    add("--requests-per-second", type=flags.positive_number, default=5, metavar="RATE", help="of all tasks together")


def add_download_only_flag(parser: argparse.ArgumentParser) -> None:
    what = "run as usual; by this flag, a recipe's --download-only does the step on the login node"
    parser.add_argument("--download-only", action="store_true", help=what)


def add_archive_flags(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(expects="archives")
    parser.add_argument("--input", nargs="+", metavar="WARC", help="WARC or WET files, folders, globs or URLs")
    flags.add_file_flags(parser.add_argument)
    streaming = parser.add_argument_group("instead of --input, streaming from a crawl")
    add_crawl_flags(streaming, required=False)
    streaming.add_argument("--cycle", type=flags.at_least(1), default=1000, metavar="N", help="archives in one cycle")
    add = parser.add_argument_group("pages").add_argument
    add("--extractor", choices=["trafilatura", "resiliparse"], default="trafilatura", help="the second is faster")
    add("--early-language-check", action="store_true", help="faster: extract only pages that seem to be wanted")
    add("--url-filter", action=argparse.BooleanOptionalAction, default=True, help="FineWeb's lists of adult sites")
    add("--blocklist", type=flags.local_path, metavar="FILE", help="more domains or URLs to reject, one a line")
    add("--max-page-size", type=flags.at_least(1), default=8, metavar="MIB", help="larger pages are rejected")
    add("--page-seconds", type=flags.at_least(0), default=30, metavar="N", help="of CPU time for one page; 0 is any")
    opt_outs = parser.add_argument_group("opt-outs")
    what = "reject pages with noai, a TDM reservation or a saved robots.txt against them"
    opt_outs.add_argument("--opt-outs", action=argparse.BooleanOptionalAction, default=True, help=what)
    add_robots_flags(opt_outs, required=False)


def read_archive_flags(args: Args) -> "ArchiveSource":
    from llm_foundry.data.cc.crawl.paths import CrawlOptions
    from llm_foundry.data.cc.pages.cycles import ArchiveSource

    if not args.crawl and (args.files or args.start):
        raise UserError("--files and --start are for --crawl.")
    args.input = args.input or []
    crawl = args.options(CrawlOptions) if args.crawl else None
    return ArchiveSource(args.input_options, crawl, args.cycle)
