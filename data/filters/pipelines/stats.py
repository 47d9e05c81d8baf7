"""The results of datatrove's statistics blocks: one file for each unit, and their sum as `StatsMerger` writes it.

The blocks' own files would not do. They lose the count of values that are all 0, which makes a merged mean too high.
"""

import heapq
import json
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import astuple
from pathlib import Path
from typing import Any
from urllib.parse import quote
from zipfile import ZIP_DEFLATED, ZipFile

from datatrove.data import Document
from datatrove.pipeline.stats.base import BaseStats
from datatrove.utils.stats import MetricStats, MetricStatsDict

from llm_foundry.shared.inputs.records import to_json_value
from llm_foundry.shared.stages.output_dir import WORK, OutputDir


def _get_unit_file(unit: str) -> str:
    return f"{WORK}/stats/{unit}.zip"


class UnitStats:
    """One unit's tables, by block, group and statistic."""

    def __init__(self) -> None:
        self._tables: dict[tuple[str, str, str], Any] = defaultdict(MetricStatsDict)

    def measure(self, name: str, block: BaseStats, documents: Iterable[Document]) -> Iterator[Document]:
        """Stand in for the block's `run`."""
        for document in documents:
            values = {stat: to_json_value(value) for stat, value in block.extract_stats(document).items()}
            for group in block.groups:
                for stat, value in values.items():
                    if value is not None:  # it was NaN or infinite
                        key, counts = block.get_kv(document, value, group)
                        for part, count in counts.items() if isinstance(counts, dict) else [("", counts)]:
                            self._tables[name, group, f"{stat}__{part}" if part else stat][key] += count
            document.metadata.update(values)
            yield document

    def save(self, blocks: dict[str, Any], folder: OutputDir, unit: str) -> None:
        with folder.create(_get_unit_file(unit)) as file, ZipFile(file, "w", ZIP_DEFLATED) as archive:
            for (name, group, stat), table in self._tables.items():
                rows = {key: astuple(each) for key, each in _keep_top(table, blocks[name], group).items()}
                archive.writestr(f"{name}/{group}/{quote(str(stat), safe=' ,:()[]<>=+')}", json.dumps(rows))


def _keep_top(table: Any, block: BaseStats, group: str) -> Any:
    if group not in block.top_k_cfg.top_k_groups:
        return table
    return MetricStatsDict(init=dict(heapq.nlargest(block.top_k_cfg.top_k, table.items(), key=lambda pair: pair[1].n)))


def merge_stats(blocks: dict[str, Any], folder: OutputDir, units: Sequence[str]) -> None:
    """Write stats/BLOCK/GROUP/STAT/metric.json. One table is in memory at a time, and units add up in their order."""
    files: dict[str, list[Path]] = defaultdict(list)
    for path in (folder.root / _get_unit_file(unit) for unit in units):
        with ZipFile(path) as archive:
            for member in archive.namelist():
                files[member].append(path)
    for member, paths in files.items():
        table, (name, group, _) = MetricStatsDict(), member.split("/")
        for path in paths:
            with ZipFile(path) as archive:
                for key, row in json.loads(archive.read(member)).items():
                    table[key] += MetricStats(*row)
        folder.write_text(f"stats/{member}/metric.json", json.dumps(_keep_top(table, blocks[name], group).to_dict()))
