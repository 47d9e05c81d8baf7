"""The parts that both cards have. Cards state what the manifests record, so they name no licence, author or use."""

import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import yaml

from llm_foundry.shared.utils.formatting import escape_markdown, format_list, format_markdown_table, format_number
from llm_foundry.tools.reporting.filter_stats import FilterStats, is_filter
from llm_foundry.tools.reporting.stages import StageInfo

_ORIGINS = {
    "synthetic/": "is model-written",
    "alignment/gym/generate.py": "holds gym tasks, which a program made from model-written templates",
    "alignment/gym/assess.py": "holds model-written replies",
    "data/filters/run_classifier.py": "is model-labelled: a classifier gave its scores",
    "data/cc/extract.py": "is text from web archives",
    "data/cc/fineweb2.py": "is text from web archives",
    "data/cc/download_fineweb2.py": "is web text from Hugging Face's FineWeb data sets, under the licence ODC-By 1.0",
}
UNSTATED = "The run records no licence, author or intended use, so this card states none."


def render_card(header: dict[str, Any], parts: list[str]) -> str:
    known = {key: value for key, value in header.items() if value}
    # One line to a value, or a name that holds a line of dashes would end the header.
    flat = {key: " ".join(value.split()) if isinstance(value, str) else value for key, value in known.items()}
    return f"---\n{yaml.safe_dump(flat, sort_keys=False, allow_unicode=True)}---\n\n" + "\n\n".join(parts) + "\n"


def render_section(title: str, *parts: str) -> list[str]:
    return [f"## {title}", *filter(None, parts)] if any(parts) else []


def render_rows(head: list[str], rows: Sequence[Iterable[object]]) -> str:
    return format_markdown_table(head, rows) if rows else ""


def render_stages(chain: list[StageInfo]) -> list[str]:
    filters = [FilterStats.of(stage) for stage in chain if is_filter(stage)]
    counts = [(each.stage, map(format_number, (each.read, each.written, each.rejected))) for each in filters]
    rows = [[stage.name, stage.script, *figures] for stage, figures in counts]
    origins = [f"- {escape_markdown(stage.name)} {origin}" for stage in chain for origin in _origins(stage)]
    origins += [f"- {escape_markdown(f'{it.stage.name} {it.shortened}')}." for it in filters if it.shortened]
    return [render_rows(["Stage", "Script", "Read", "Written", "Rejected"], rows), "\n".join(origins)]


def _origins(stage: StageInfo) -> Iterator[str]:
    name = "".join(stage.values("--model")[-1:]) or stage.manifest.get("model")  # a --config may have given it
    writer = f" (the model is {escape_markdown(stage.shorten_path(name))})" if isinstance(name, str) else ""
    origins = {"synthetic/": "is model-labelled"} if stage.settings.get("write_as") == "labels" else _ORIGINS
    yield from (f"{origin}{writer}." for script, origin in origins.items() if stage.script.startswith(script))
    if stage.settings.get("lid_model") or stage.settings.get("lid_models"):
        yield "has model-labelled languages, from a fastText classifier."
    if stage.outside:
        yield f"read from outside the run's stages: {escape_markdown(format_list(stage.outside))}."
    if passed_over := stage.manifest.get("passed_over", {}).get("files"):
        yield f"did not read {format_number(passed_over)} other file(s) in its input folders."


def render_commands(chain: list[StageInfo]) -> list[str]:
    lines = "\n".join(" ".join(stage.command()) for stage in chain if stage.flags)
    fence = "`" * max(3, 1 + max(map(len, re.findall("`+", lines)), default=0))
    notes = ["`$RUN` is the run's folder."] * ("$RUN" in lines)
    for stage in chain:
        if stage.guessed:
            names = escape_markdown(format_list([parent.name for parent in stage.guessed]))
            name = escape_markdown(stage.name)
            notes.append(f"{name} is linked to {names} by a path in its command, and not by content.")
    versions = ", ".join(f"{name} {version}" for name, version in chain[-1].manifest.get("versions", {}).items())
    installed = versions and f"Installed at the last command: {escape_markdown(versions)}."
    return render_section("Commands", lines and f"{fence}sh\n{lines}\n{fence}", " ".join(notes), installed)
