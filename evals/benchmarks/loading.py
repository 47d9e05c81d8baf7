"""A benchmark as the harness's own objects, with its data.

A definition's `data_files` are read by `datasets`, so they must be UTF-8, and a table needs its `sep` and exact
headings. Unlike in the harness, a local table's cells stay text: NA is no missing value, and 007 no number.
`keep_default_na: true` in `dataset_kwargs` reads it as the harness does. A data set that needs a loading script is read
from the Hub's Parquet conversion.
"""

import functools
import os
import shutil
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any

import datasets
from lm_eval.tasks import TaskManager

from llm_foundry.evals.benchmarks.catalogue import Benchmark
from llm_foundry.evals.benchmarks.custom_tasks import build_task_config
from llm_foundry.evals.benchmarks.definitions import index_harness_groups, index_harness_tasks
from llm_foundry.evals.benchmarks.language_suites import identify_task
from llm_foundry.shared.models.language_id import GLOTLID
from llm_foundry.shared.utils.errors import UserError, first_line
from llm_foundry.shared.utils.files import digest, get_cache_dir, is_offline
from llm_foundry.shared.utils.lm_eval_compat import patch_task_loading
from llm_foundry.shared.utils.logs import log
from llm_foundry.shared.utils.requirements import require_attributes


@functools.cache
def _get_full_manager(folders: tuple[Path, ...]) -> Any:
    return TaskManager(include_path=list(folders))


def load_benchmark(
    benchmark: Benchmark, encoding: str, keep_copies: bool = False, lid_model: str = GLOTLID
) -> dict[str, Any]:
    """Return a benchmark's `tasks` and `groups`."""
    spec: Any = benchmark.name
    if benchmark.data:
        spec = build_task_config(benchmark.name, benchmark.data, encoding, lid_model)
    elif not benchmark.folders and (path := benchmark.definition or index_harness_tasks()[benchmark.name]):
        spec = str(path)
    datasets.disable_progress_bars()
    datasets.disable_caching()  # its key for a mapped data set misses a change to a function that the map calls
    require_attributes(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS")
    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False  # it would call a host even for a local file
    is_in_family = not (benchmark.data or benchmark.definition or benchmark.folders) and identify_task(benchmark.name)
    load = functools.partial(_load_dataset, datasets.load_dataset, keep_copies)
    with patch_task_loading(load, local_metrics=bool(is_in_family)):
        if spec != benchmark.name:  # one task needs no index of all the others
            manager = TaskManager(include_defaults=False)
        elif is_in_family:  # a language's group lies beside its members
            manager = TaskManager(include_path=[index_harness_groups()[benchmark.name].parent], include_defaults=False)
        elif benchmark.needs_harness_tasks:
            manager = _get_full_manager(benchmark.folders)
        else:
            manager = TaskManager(include_path=list(benchmark.folders), include_defaults=False)
        return dict(manager.load([spec]))


def _load_dataset(original: Callable[..., Any], keep: bool, path: str, *more: Any, **arguments: Any) -> Any:
    """Read our copy of a Hub data set. Offline, `datasets` cannot find its own of one that was asked for by files."""
    if os.path.exists(path) or ("/" not in path and "://" not in repr(arguments.get("data_files"))):
        return original(path, *more, **arguments)
    copy = get_cache_dir() / "benchmarks" / digest([path, repr(more), repr(sorted(arguments.items()))])
    if copy.is_dir():
        return datasets.load_from_disk(str(copy), keep_in_memory=True)
    try:
        loaded = _load_from_hub(original, path, *more, **arguments)
    except Exception as error:  # the library has many kinds, and so has the network
        hint = " Run this command with --download-only where there is a network." if is_offline() else ""
        what = path if "/" in path else arguments["data_files"]
        raise UserError(f"The data set {what} cannot be loaded: {first_line(error)}.{hint}") from None
    if keep:
        partial = copy.with_name(f".{uuid.uuid4().hex}")
        try:
            loaded.save_to_disk(str(partial))
            partial.rename(copy)
        finally:
            shutil.rmtree(partial, ignore_errors=True)
    return loaded


def _load_from_hub(original: Callable[..., Any], path: str, name: str | None = None, **arguments: Any) -> Any:
    try:
        return original(path, name, **arguments)
    except RuntimeError as error:
        if "scripts are no longer supported" not in str(error):
            raise
    log.warning(f"{path} needs a loading script, which `datasets` does not run. Reading the Hub's conversion of it.")
    return original(path, **arguments | {"revision": "refs/convert/parquet", "data_dir": name or "default"})
