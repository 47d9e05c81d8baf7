"""A --blocks file: which blocks can run in a stage, and what is changed in them so that results can be repeated.

The file runs anew for each unit, and its modules load once. `SamplerFilter` draws the same sample at any --tasks. That
is not stock datatrove's, whose tasks all draw alike. The public suffixes are those that tldextract ships.
"""

import ast
import mmap
import os
import random
from collections import Counter
from dataclasses import dataclass, field, replace
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from datatrove.io import DataFolder, cached_asset_path_or_download
from datatrove.pipeline.filters import FastTextClassifierFilter
from datatrove.pipeline.readers.base import BaseReader
from datatrove.pipeline.stats import StatsMerger
from datatrove.pipeline.stats.base import BaseStats
from datatrove.pipeline.writers.disk_base import DiskWriter
from tldextract import TLDExtract

from llm_foundry.shared.utils.errors import UserError
from llm_foundry.shared.utils.hashes import hash_file
from llm_foundry.shared.utils.requirements import require_attributes
from llm_foundry.shared.utils.seeds import derive_seed
from llm_foundry.shared.utils.user_code import UserFile


@dataclass(frozen=True)
class BlocksFile:
    """A file that defines `pipeline`."""

    code: UserFile
    data_files: dict[str, str] = field(default_factory=dict)
    """The hashes of the models and lists that it names, by their paths."""

    @classmethod
    def load(cls, path: Path) -> "BlocksFile":
        if not path.is_file():
            raise UserError(f"--blocks {path}: no such file. It is a Python file that defines `pipeline`.")
        _allow_our_fasttext()
        file = cls(UserFile.load(path))
        for name, block in file.blocks.items():
            if problem := _find_problem(block):
                raise UserError(f"{path}: {name} {problem}.")
        return replace(file, data_files={name: hash_file(Path(name)) for name in file._list_data_files()})

    @property
    def blocks(self) -> dict[str, Any]:
        """The blocks by name, to look at. `build` gives those to run."""
        return self._name_blocks(self.code.module)

    def contents(self) -> dict[str, str]:
        """Return the entries of `StageJob.contents`."""
        files = enumerate(self.data_files.items(), 1)
        return self.code.hashes | {f"{Path(name).name} (file {n} of --blocks)": content for n, (name, content) in files}

    def build(self, unit: int) -> dict[str, Any]:
        """Return new blocks for one unit, so that nothing depends on which units a task did before."""
        for name, content in self.data_files.items():
            if not os.path.isfile(name) or hash_file(Path(name)) != content:
                raise UserError(f"{name}, which --blocks names, has changed since the stage began, or is not here.")
        _allow_our_fasttext()
        random.seed(derive_seed("blocks", unit))
        np.random.seed(derive_seed("blocks", unit) % 2**32)
        blocks = self._name_blocks(self.code.run())
        for name, block in blocks.items():
            for key, value in _get_attributes(block).items():
                if isinstance(value, TLDExtract):  # which would download the list of suffixes
                    private = value.include_psl_private_domains
                    setattr(block, key, TLDExtract(None, (), include_psl_private_domains=private))
                elif isinstance(generator := getattr(value, "__self__", value), np.random.Generator):
                    _reseed(generator, unit, name, key)
            if isinstance(block, FastTextClassifierFilter):
                with self.code.translate_errors(f"cannot load the model of {name}"):
                    _give_model(block, self.data_files.get(os.path.abspath(block.model_url)))
        return blocks

    def _name_blocks(self, module: Any) -> dict[str, Any]:
        if not (isinstance(pipeline := getattr(module, "pipeline", None), list | tuple) and pipeline):
            raise UserError(f"{self.code.path} must define `pipeline`, a list of one or more datatrove blocks.")
        blocks, seen = {}, Counter[str]()
        for block in pipeline:
            seen[name := getattr(block, "__name__", type(block).__name__).strip("<>")] += 1
            blocks[name if seen[name] == 1 else f"{name}-{seen[name]}"] = block
        return blocks

    def _list_data_files(self) -> list[str]:
        """Return the files that a string in the source names, from here or from its folder, or a block's setting."""
        texts = [node.value for node in ast.walk(ast.parse(self.code.source)) if isinstance(node, ast.Constant)]
        texts += [value for block in self.blocks.values() for value in _get_attributes(block).values()]
        names = [os.path.expanduser(text) for text in texts if isinstance(text, str | Path)]
        paths = [os.path.join(folder, name) for name in names for folder in ("", self.code.path.parent)]
        found = dict.fromkeys(os.path.abspath(path) for path in paths if os.path.isfile(path))
        return [path for path in found if path != str(self.code.path)]


def _get_attributes(block: Any) -> dict[str, Any]:
    return dict(getattr(block, "__dict__", {}))


def _find_problem(block: Any) -> str | None:
    """Say why a block cannot run in a stage, and what to do."""
    if isinstance(block, type):
        return "is a class. Put an instance into `pipeline`, with its brackets"
    if not callable(block):
        return "is no block, nor a function of (data, rank, world_size)"
    if isinstance(block, BaseReader):
        return "is a reader. Remove it, and give its files as --input"
    if isinstance(block, DiskWriter):
        return "is a writer. Remove it: the records go to --output, and convert.py makes other formats of them"
    if isinstance(block, StatsMerger):
        return "is not needed. Remove it: the statistics are merged into OUT/stats/"
    if "DEDUP" in str(getattr(block, "type", "")):
        return "needs the whole corpus, and a block sees one part. Use minhash.py, exact.py or passages.py"
    if isinstance(block, BaseStats) and type(block).run is BaseStats.run:
        return None
    own = _get_attributes(block)
    writers = [key for key, value in own.items() if isinstance(value, DiskWriter) and key != "exclusion_writer"]
    if writers or isinstance(own.get("output_folder"), DataFolder):
        return "writes files of its own, which a stage could not account for. Run it on the output, with datatrove"
    return None


def _reseed(generator: np.random.Generator, *names: object) -> None:
    """Give each unit its own fixed draws. With one seed for all, each would keep the same positions."""
    bits = generator.bit_generator
    seed = getattr(bits.seed_seq, "entropy", None)
    is_random = isinstance(seed, int) and seed >= 2**64  # without a seed, NumPy draws 128 bits
    bits.state = type(bits)(derive_seed(0 if is_random else seed, *names)).state


def _allow_our_fasttext() -> None:
    """The stock filter asks for another build of fastText, which would overwrite ours. `_give_model` makes ours do."""
    require_attributes(FastTextClassifierFilter, "_requires_dependencies")
    FastTextClassifierFilter._requires_dependencies = []


def _give_model(block: Any, content: str | None) -> None:
    """Load a local model from its place. The stock filter would go on using its first copy after the file changed."""
    path = os.fspath(block.model_url)
    if "://" in path:
        path = cached_asset_path_or_download(path, progress=False, namespace="filters", subfolder="fasttext")
    require_attributes(block, "_model")
    with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as model:
        block._model = _load_fasttext(path, content)
        for label, _ in block.keep_labels or block.remove_labels or []:
            if model.find(f"__label__{label}\0".encode()) < 0:
                raise ValueError(f"{block.model_url} has no label '{label}'")


@lru_cache(4)
def _load_fasttext(path: str, content: str | None) -> Any:
    import fasttext

    return fasttext.load_model(path)
