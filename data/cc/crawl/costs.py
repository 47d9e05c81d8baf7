"""What a download will cost in requests, bytes and hours, which decides its route and whether it starts.

The hours are the requests over the rate, or the bytes over the connections' speed, whichever is more.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from llm_foundry.data.cc.crawl.paths import CrawlOptions
from llm_foundry.shared.utils.errors import UserError
from llm_foundry.shared.utils.formatting import format_table
from llm_foundry.shared.utils.logs import log

ROUTES = {"ranges": 256 << 10, "archives": math.inf}
"""The longest gap between two wanted records of an archive that each route reads through, to save a request."""
CONNECTION_SPEED = 25  # MB/s, as expected of each
_ARCHIVE_BYTES = {"warc": 10**9, "wet": 10**8, "robotstxt": 2 * 10**6}  # roughly
_ADVICE = "FineWeb-2 has the crawls of 2013 to 2024, cleaned already: see data/cc/download_fineweb2.py."

Cost = tuple[int, int]
"""Requests and bytes."""


@dataclass(frozen=True)
class DownloadBudget:
    """How many hours a download may take."""

    max_hours: float = 168

    def estimate_hours(self, crawl: CrawlOptions, cost: Cost) -> float:
        requests, size = cost
        speed = crawl.connections * CONNECTION_SPEED * 1e6
        return max(requests / crawl.make_throttle().get_rate(), size / speed) / 3600

    def choose_route(
        self, crawl: CrawlOptions, costs: Mapping[str, Cost], asked: str | None = None, has_begun: bool = False
    ) -> str:
        """Log each route's cost, and return the quickest or the one that was `asked` for.

        One that takes too long is refused, unless it `has_begun`: a server's slowdown must not end a chain of jobs.
        """
        hours = {route: self.estimate_hours(crawl, cost) for route, cost in costs.items()}
        route = asked or min(costs, key=lambda route: (hours[route], costs[route][1]))
        rows = [(name, requests, size / 1e9, hours[name]) for name, (requests, size) in costs.items()]
        limits = f"{crawl.make_throttle().get_rate():,.4g} requests a second"
        limits += f" over {crawl.connections} connection(s) of {CONNECTION_SPEED} MB/s"
        log.info(f"Still to fetch, at {limits}:\n{format_table([('route', 'requests', 'GB', 'hours'), *rows])}")
        if hours[route] > self.max_hours and not has_begun:
            raise UserError(
                f"The route '{route}' would take about {hours[route]:,.0f} hours, and --max-hours is "
                f"{self.max_hours:g}. {_ADVICE} For newer pages, raise --max-hours, or take some whole archives: "
                "--files N without --language."
            )
        log.info(f"Taking the route '{route}'.")
        return route


def estimate_archives(crawl: CrawlOptions, count: int) -> Cost:
    return count, count * _ARCHIVE_BYTES[crawl.kind]


def warn_if_long(crawl: CrawlOptions, archives: int) -> None:
    """Warn before streaming. It is not refused, since its output can be used after each cycle."""
    budget = DownloadBudget()
    if (hours := budget.estimate_hours(crawl, estimate_archives(crawl, archives))) > budget.max_hours:
        log.warning(
            f"Streaming {archives:,} archives over {crawl.connections} connection(s) takes about {hours:,.0f} hours, "
            f"however many tasks run. {_ADVICE}"
        )
