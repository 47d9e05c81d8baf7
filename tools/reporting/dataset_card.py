"""A data set's card for the Hub."""

from collections.abc import Iterable, Iterator
from copy import deepcopy
from typing import Any

from llm_foundry.shared.utils.formatting import escape_markdown, format_list, format_number
from llm_foundry.tools.reporting.card_parts import (
    UNSTATED,
    render_card,
    render_commands,
    render_rows,
    render_section,
    render_stages,
)
from llm_foundry.tools.reporting.corpus_figures import TABLES, CorpusSummary
from llm_foundry.tools.reporting.filter_stats import FilterStats, is_filter, read_first_rows
from llm_foundry.tools.reporting.formatting import format_bytes, format_percent
from llm_foundry.tools.reporting.stages import StageInfo, list_languages

_SIZES = ("1K", "10K", "100K", "1M", "10M", "100M", "1B", "10B", "100B", "1T")
_MOST_ROWS = 15
_TEXT_COLUMNS = {"id": "string", "text": "string", "metadata": "json"}
_CHECKS = {  # each with the settings, entries of a manifest or scripts that show it
    "Language": ("least_scores",),
    "Exact copies": ("hashes", "signatures"),
    "Near-duplicates": ("signatures",),
    "Personal data": ("mask",),
    "Opt-outs": ("opt_outs",),
    "Benchmarks": ("benchmarks",),
    "Takedown lists": ("tools/takedown.py",),
}
_NOT_ANONYMOUS = "Names, postal addresses and identity numbers are not masked, so the data is not anonymous."
_NO_STATISTICS = "corpus_stats.py has not described this stage, so its sources, domains and licences are not known."


def render_dataset_card(stage: StageInfo, corpora: list[CorpusSummary]) -> str:
    corpus = next((each for each in corpora if each.fingerprint == stage.manifest["fingerprint"]), None)
    chain, counts = stage.data_chain(), stage.counts
    count, languages = counts.get("written", 0), list_languages(chain)
    files = {name: written for name, written in stage.manifest["files"].items() if name.startswith("data/")}
    configs, sample = _configs(files) if stage.kind == "records" else [], list[dict[str, Any]]()
    with stage.note_damage("its records"):
        sample += read_first_rows(stage, "data")
    header = {
        "pretty_name": stage.name,
        "language": sorted({code.split("_")[0] for code in languages}),
        "size_categories": [_size_category(count)],
        "tags": ["llm-foundry", *["synthetic"] * any(each.script.startswith("synthetic/") for each in chain)],
        "configs": configs,
        "dataset_info": _declare_features(configs, sample),
    }
    facts = [] if stage.script == "tools/subset.py" else [("Documents", format_number(count))]  # it counts rows alone
    facts += [(key.capitalize(), format_number(counts[key])) for key in ("tokens", "rows") if key in counts]
    facts += [("Tokens without repeats", format_number(counts["unique_tokens"]))] if "unique_tokens" in counts else []
    facts += corpus.facts[1:] if corpus else []
    facts += [("Languages", ", ".join(languages))] if languages else []
    facts += [("Files", format_number(len(files))), ("Size on disk", format_bytes(sum(files.values())))]
    fields = list(dict.fromkeys(key for row in sample for key in row.get("metadata", ())))
    facts += [("Metadata, in a sample", format_list(fields, 40))] if fields else []
    subsets = [[name, format_number(count)] for name, count in counts.get("subsets", {}).items()]
    found = [(each, reason) for each in filter(is_filter, chain) for reason in FilterStats.of(each).reasons]
    reasons = [[each.name, reason.name, reason.meaning, format_number(reason.count)] for each, reason in found]
    parts = [f"# {escape_markdown(stage.name)}", "A data set made with LLM Foundry.", UNSTATED]
    parts += render_section(
        "Contents", render_rows(["", "Value"], facts), render_rows(["Subset", "Documents"], subsets)
    )
    parts += render_section("Composition", *(_composition(corpus) if corpus else [_NO_STATISTICS] * bool(configs)))
    parts += render_section(
        "Sources and curation", *render_stages(chain), _render_sources(chain, corpus) if corpus else ""
    )
    parts += render_section("Checks", _render_checks(chain), "An input may have been checked before this run.")
    parts += render_section("What was rejected", render_rows(["Stage", "Reason", "Meaning", "Documents"], reasons))
    filters = map(FilterStats.of, filter(is_filter, chain))
    masked = [[each.stage.name, what, format_number(count)] for each in filters for what, count in each.masked]
    parts += render_section(
        "What was masked",
        render_rows(["Stage", "Personal data", "Replacements"], masked),
        _NOT_ANONYMOUS * bool(masked),
    )
    return render_card(header, [*parts, *render_commands(stage.chain())])


def _composition(corpus: CorpusSummary) -> Iterator[str]:
    for table in corpus.tables:
        rows = [row for row in table.rows if row.name is not None and row.sizes["kept"].documents]
        if table.key not in ("date", "length"):
            rows = sorted(rows, key=lambda row: -row.sizes["kept"].documents)
        sizes = [(row.label, row.sizes["kept"]) for row in rows[:_MOST_ROWS]]
        if (rest := corpus.size.without(size for _, size in sizes)).documents:
            sizes.append(("all others", rest))
        cells = [
            [
                name,
                format_number(size.documents),
                format_bytes(size.bytes),
                format_percent(size.bytes, corpus.size.bytes),
            ]
            for name, size in sizes
        ]
        yield render_rows([TABLES[table.key], "Documents", "Text", "Share of text"], cells)
        if table.key == "license":
            yield "These licences are those that the documents name. The run has not checked them."
        if table.undercount:
            yield f"A row may lack up to {format_number(table.undercount)} documents."


def _render_sources(chain: list[StageInfo], corpus: CorpusSummary) -> str:
    """Compare each source with what it was at the first stage that counts sources and that all documents passed."""
    kept = {row.name: row.sizes["kept"].documents for it in corpus.tables if it.key == "source" for row in it.rows}
    first = None
    for stage in reversed(chain):
        first = FilterStats.of(stage) if is_filter(stage) and "written_by_source" in stage.counts else first
        if len(stage.sources) != 1 or stage.outside:
            break
    if first is None or "(others)" in first.stage.counts["written_by_source"]:
        return ""
    sizes = [(name, read, kept[name]) for name, _, read in first.lost_by_source if name in kept]
    sizes = sorted(sizes, key=lambda size: -size[1])[:_MOST_ROWS]
    if rest := first.read - sum(read for _, read, _ in sizes):
        sizes.append(("all others", rest, corpus.size.documents - sum(left for _, _, left in sizes)))
    rows = [[name, format_number(read), format_number(left), format_percent(left, read)] for name, read, left in sizes]
    return render_rows(["Source", f"Read by {first.stage.name}", "In this data set", "Share"], rows)


def _render_checks(chain: list[StageInfo]) -> str:
    # The first release's filters masked without a setting for it.
    facts = {it: {"mask": "thresholds" in it.settings, it.script: True, **it.settings, **it.manifest} for it in chain}
    rows = []
    for check, keys in _CHECKS.items():
        done = [_describe_check(check, each) for each in chain if any(map(facts[each].get, keys))]
        rows.append([check, "; ".join(done) or "no stage of this run"])
    return render_rows(["Check", "Made by"], rows)


def _describe_check(check: str, stage: StageInfo) -> str:
    if check == "Benchmarks" and (names := stage.values("--against")):
        return f"{stage.name}, against {', '.join(map(stage.shorten_path, names))}"
    if check == "Opt-outs" and not stage.settings.get("robots"):
        return f"{stage.name}, without --robots"
    return stage.name


def _declare_features(configs: list[dict[str, str]], rows: list[dict[str, Any]]) -> list[dict[str, Any]] | None:
    """Without this, `datasets` takes the first file's metadata for the schema, and fails on another source's."""
    if not rows or any(row.keys() != _TEXT_COLUMNS.keys() for row in rows):
        return None
    features = [{"name": name, "dtype": dtype} for name, dtype in _TEXT_COLUMNS.items()]
    return [{"config_name": each["config_name"], "features": deepcopy(features)} for each in configs]  # no YAML aliases


def _size_category(count: int) -> str:
    place = len(str(int(count))) - 4
    return "n<1K" if place < 0 else "n>1T" if place + 1 >= len(_SIZES) else f"{_SIZES[place]}<n<{_SIZES[place + 1]}"


def _configs(files: Iterable[str]) -> list[dict[str, str]]:
    folders = dict.fromkeys(name.rpartition("/")[0] for name in files)
    return [{"config_name": folder[5:] or "default", "data_files": f"{folder}/*"} for folder in folders]
