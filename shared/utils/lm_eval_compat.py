"""Users' task definitions for lm-evaluation-harness, which by itself passes over those that it cannot read."""

import functools
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import yaml

from llm_foundry.shared.utils.config import read_text
from llm_foundry.shared.utils.files import escape_glob
from llm_foundry.shared.utils.logs import log

_COPIES = {"__pycache__", ".ipynb_checkpoints", "__MACOSX"}
# A definition that has one of these has chosen how its table's cells are read.
_CELL_SETTINGS = {"converters", "features", "keep_default_na", "na_filter", "na_values", "decimal", "thousands"}


def is_task_file(name: str) -> bool:
    return name.lower().endswith((".yaml", ".yml"))


def task_files(folder: Path) -> list[Path]:
    """Of two that define one name, the first counts."""
    found = (path for path in folder.rglob("*") if is_task_file(path.name) and _COPIES.isdisjoint(path.parts))
    return sorted(found, key=Path.as_posix)


@contextmanager
def harness_reads_as_we_do() -> Iterator[None]:
    """Give the harness our endings and encodings, and keep `datasets` from taking a file's name for a glob."""
    import datasets
    from lm_eval.tasks import _index, _yaml_loader

    def load(file: Any, **settings: Any) -> Any:
        return yaml.load(read_text(Path(file.name)), **settings)

    with (
        patch.object(_index.TaskIndex, "_iter_yaml_files", staticmethod(task_files)),
        patch.object(_yaml_loader, "yaml", SimpleNamespace(**vars(yaml) | {"load": load})),
        patch.object(datasets, "load_dataset", functools.partial(_load_dataset, datasets.load_dataset)),
    ):
        yield


def _load_dataset(original: Callable[..., Any], path: str, *more: Any, **arguments: Any) -> Any:
    # Otherwise, the files' names start at a data set's own folder.
    if "/" not in path and not os.path.exists(path) and arguments.get("data_files") and not arguments.get("data_dir"):
        arguments["data_files"] = _as_globs(arguments["data_files"])
    load = functools.partial(original, path, *more, **arguments)
    if path == "csv" and _CELL_SETTINGS.isdisjoint(arguments) and "://" not in repr(arguments.get("data_files")):
        return _with_cells_as_written(load)
    return load()


def _with_cells_as_written(load: Callable[..., Any]) -> Any:
    """pandas takes `NA`, `None` and `null` for missing values, and `007` for 7. Labels must stay numbers, though."""
    load = functools.partial(load, keep_default_na=False, na_values=[""])
    splits = load()
    columns = {name for split in splits.values() for name in split.column_names}
    written = load(converters=dict.fromkeys(sorted(columns), str))
    changed = [
        name
        for name in sorted(columns)
        if any(any(map(_is_changed, written[key][name], split[name])) for key, split in splits.items())
    ]
    if not changed:
        return splits
    log.warning(f"These columns of a task's CSV file stay text, since numbers would change them: {', '.join(changed)}.")
    return load(converters=dict.fromkeys(changed, str))


def _is_changed(cell: str, value: object) -> bool:
    return type(value) in (int, float) and cell.strip() not in (str(value), str(value).removesuffix(".0"))


def _as_globs(files: Any) -> Any:
    if isinstance(files, dict):
        return {split: _as_globs(own) for split, own in files.items()}
    if isinstance(files, list):
        return list(map(_as_globs, files))
    return escape_glob(os.path.abspath(files)) if isinstance(files, str) and "://" not in files else files
