"""Opt-outs from AI training: `noai`, reservations by the TDM Reservation Protocol (TDMRep), and robots.txt.

`noai` counts whichever crawler it addresses, and `noimageai` alone does not. For TDMRep, a `meta` tag overrules the
header, and that the first matching rule of tdmrep.json. robots.txt is read by RFC 9309, with Protego. A `User-agent`
line must have the agent's whole name, as `CCBot/2.0` does, and an agent without rules has those of `*`. A rejected
record keeps its URL and no text.
"""

import json
import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

from protego import Protego

from llm_foundry.data.cc.pages.flags import OptOutOptions
from llm_foundry.data.cc.pages.markup import PageMarkup
from llm_foundry.data.cc.pages.site_files import ROBOTS, TDMREP, SiteFileIndex, SiteFileSources
from llm_foundry.shared.flags import TaskOptions
from llm_foundry.shared.record_stage import RecordPlan
from llm_foundry.shared.stages.output_dir import OutputDir
from llm_foundry.shared.utils.errors import UserError
from llm_foundry.shared.utils.urls import split_host

REASONS = NOAI, TDM, DISALLOWED = "opt_out_noai", "opt_out_tdm", "opt_out_robots_txt"
_PARSED_FILES = 64  # in memory at once
_USER_AGENT_LINE = re.compile(r"\s*user[ -]?agent\b[\s:]*(\*(?!\S))?(.*)")


@dataclass(frozen=True)
class OptOutFilter:
    """Finds a page's opt-out in its headers, its tags and its site's saved files."""

    user_agents: tuple[str, ...]
    sources: SiteFileSources
    index: SiteFileIndex | None = None

    @classmethod
    def from_options(cls, options: OptOutOptions) -> "OptOutFilter":
        if options.robots and not options.opt_outs:
            raise UserError("--robots contradicts --no-opt-outs.")
        agents = sorted({name.lower() for name in options.user_agents})
        return cls(tuple(agents), SiteFileSources.find(options.robots or []))

    def settings(self) -> dict[str, Any]:
        return {"opt_outs": list(REASONS), "user_agents": list(self.user_agents)} | self.sources.settings()

    def with_index(self, plan: RecordPlan, folder: OutputDir, tasks: TaskOptions, scan_input: bool) -> "OptOutFilter":
        """Return the filter as tasks need it: with an index of the sites' files, in place of their sources."""
        index = self.sources.build_index(plan, folder, tasks, scan_input)
        return replace(self, sources=SiteFileSources(), index=index)

    def find_reason(self, url: str, page: PageMarkup) -> str | None:
        tags = list(page.iter_meta_tags()) if page.mentions(b"noai", b"tdm-reservation") else []
        directives = page.list_headers("x-robots-tag")
        directives += [value for name, value in tags if "bot" in name or name in self.user_agents]
        if any("noai" in re.split(r"[\s,;:\"']+", value.lower()) for value in directives):
            return NOAI
        local = f"http://host{split_host(url)[1]}"  # Protego would raise on a strange host, and needs none
        # A tag overrules the header, and that the site's file.
        reserved = _read_reservation(value for name, value in tags if name == "tdm-reservation")
        if reserved is None:
            reserved = _read_reservation(page.list_headers("tdm-reservation"))
        if reserved is None and self.index and (content := self.index.find(url, TDMREP)):
            reserved = next((value for rule, value in _parse_tdmrep(content) if not rule.can_fetch(local, "*")), None)
        if reserved:
            return TDM
        if self.index and (content := self.index.find(url, ROBOTS)):
            rules = _parse_robots(content, self.user_agents)
            return None if all(rules.can_fetch(local, agent) for agent in self.user_agents) else DISALLOWED
        return None


def _read_reservation(values: Iterable[str]) -> bool | None:
    """Return None where nothing is declared, which includes any value but 0 and 1."""
    found = {part.strip(" \t\"'") for value in values for part in value.split(",")}
    return "1" in found if found & {"0", "1"} else None


@lru_cache(_PARSED_FILES)
def _parse_robots(content: str, user_agents: tuple[str, ...]) -> Protego:
    """Match crawlers by their whole names. Protego would take `Google` for Google-Extended, and miss `CCBot/2.0`."""
    lines = []
    for line in content.splitlines():
        if match := _USER_AGENT_LINE.match(line.partition("#")[0].lower()):
            names = [match[1] or "", *(name for name in re.findall(r"[\w.-]+", match[2]) if name in user_agents)]
            lines += [f"User-agent: {name}" for name in names]  # an empty one still starts a group
        else:
            lines.append(line)
    return Protego.parse("\n".join(lines))


@lru_cache(_PARSED_FILES)
def _parse_tdmrep(content: str) -> list[tuple[Protego, bool | None]]:
    """Return the rules, of which the first that matches counts. Their patterns are those of robots.txt."""
    rules = []
    with suppress(ValueError, RecursionError):  # a site that has no such file may answer with a page
        for rule in found if isinstance(found := json.loads(content), list) else [found]:
            if isinstance(rule, dict) and isinstance(location := rule.get("location"), str):
                pattern = "%20".join(location.encode(errors="replace").decode().split())
                reserved = _read_reservation([str(rule.get("tdm-reservation"))])
                rules.append((Protego.parse(f"User-agent: *\nDisallow: {pattern}"), reserved))
    return rules
