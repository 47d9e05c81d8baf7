"""A user's Python file that drops, changes or routes rows."""

import functools
import importlib.util
import json
import os
import sys
import sysconfig
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.machinery import SourceFileLoader
from pathlib import Path
from typing import Any

from llm_foundry.shared.utils.config import parse_config, read_config, read_text
from llm_foundry.shared.utils.errors import UserError, first_line, suggest
from llm_foundry.shared.utils.files import identify_file
from llm_foundry.shared.utils.hashes import hash_by_identity, hash_file

_SHIPPED = Path(__file__).resolve().parents[1] / "parsers"
# What stands for each in a fingerprint, as a hash does for a user's file. Change one only if its results change.
_SHIPPED_IDENTITIES = {
    "add_uuid": "559:9aaabbd94e873dd2dfb653bfff362b7f",
    "answered": "539:236b1966532550432f16438a270136e8",
    "min_score": "666:426eee9fa2876fc4cc13dca7a6e9bcf6",
    "mistakes": "713:5bef7cd6b4dfdc60e8eb67017e26ac8e",
    "reasoning": "1908:a29ae7b67afa34f7a0eace405b9e0e5c",
    "solutions": "580:5b857e3aee99f23da08e340a729c971f",
    "solved": "1075:4f9ef787e1500eeaa461109984dede9a",
    "with_passage": "523:c9d83f0195b15da0918801b91723f828",
}


@dataclass(frozen=True)
class UserParser:
    """A --parser file with its config."""

    path: Path
    identity: str
    config: dict[str, Any]
    subsets: list[str] | None = None
    """The only ones that it may name, if it declares them."""

    @classmethod
    def load(cls, name: str, config_text: str | None) -> "UserParser":
        shipped = {stem: _SHIPPED / f"{stem}.py" for stem in _SHIPPED_IDENTITIES}
        if not (path := shipped.get(name.replace("-", "_"), Path(name).absolute())).is_file():
            raise UserError(f"--parser {name} is no Python file, nor one that ships. {suggest(name, shipped)}".strip())
        identity = _SHIPPED_IDENTITIES[path.stem] if path.resolve() in shipped.values() else identify_file(path)
        parser = cls(path, identity, _read_config(config_text))
        with parser._translate_errors("failed to load"):
            module, _ = _load_module(path, parser.identity)
        if not callable(getattr(module, "parse", None)):
            raise UserError(f"{path} has no function parse(row, config).")
        with parser._translate_errors("refuses its --parser-config"):
            getattr(module, "validate", lambda config: None)(parser.config)
            declared = list(map(str, module.subsets(parser.config))) if hasattr(module, "subsets") else None
        return cls(path, parser.identity, parser.config, declared)

    @property
    def is_shipped(self) -> bool:
        return self.identity in _SHIPPED_IDENTITIES.values()

    def contents(self) -> dict[str, str]:
        """Return entries of `StageJob.contents`: the file, and the user's own modules that it imports as it loads."""
        if self.is_shipped:
            return {}
        helpers = _load_module(self.path, self.identity)[1]
        return hash_by_identity(self.path) | {f"the module {name}": hash_file(path) for name, path in helpers.items()}

    def __call__(self, row: dict[str, Any], record_id: str) -> tuple[Any, dict[str, Any] | None]:
        """Return the subset, or None, and the row, or None to drop it."""
        with self._translate_errors(f"failed on record {record_id}"):
            answer = _load_module(self.path, self.identity)[0].parse(row, self.config)
        subset, parsed = answer if isinstance(answer, tuple) and len(answer) == 2 else (None, answer)
        if not isinstance(parsed, dict | None):
            raise UserError(f"{self.path} returned {type(parsed).__name__}. Return a dict, (subset, dict) or None.")
        if subset is not None and self.subsets is not None and str(subset) not in self.subsets:
            raise UserError(f"{self.path} sent record {record_id} to '{subset}', which subsets() does not declare.")
        return subset, parsed and {str(key): value for key, value in parsed.items()}

    @contextmanager
    def _translate_errors(self, what: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            frames = traceback.extract_tb(error.__traceback__)
            lines = [frame.lineno for frame in frames if frame.filename == str(self.path)]
            place = f", line {lines[-1]}," if lines else ""
            raise UserError(f"{self.path}{place} {what}: {type(error).__name__}: {first_line(error)}.") from None


def _read_config(text: str | None) -> dict[str, Any]:
    if not text:
        return {}
    is_inline = text.lstrip().startswith("{")
    values = parse_config(os.fsencode(text), ".json", "--parser-config") if is_inline else read_config(Path(text))
    return dict(json.loads(json.dumps(values, default=str)))  # as the manifest will hold it


@functools.cache
def _load_module(path: Path, identity: str) -> tuple[Any, dict[str, Path]]:
    loader = SourceFileLoader(f"foundry_parser_{identity.split(':')[1]}", str(path))
    spec: Any = importlib.util.spec_from_loader(loader.name, loader)
    module = sys.modules[loader.name] = importlib.util.module_from_spec(spec)
    before = set(sys.modules)
    exec(loader.source_to_code(read_text(path), str(path)), vars(module))  # bytecode could outlive an edit
    files = {name: getattr(sys.modules[name], "__file__", None) for name in sys.modules.keys() - before}
    return module, {name: Path(file) for name, file in files.items() if file and _is_users_own(name, Path(file))}


def _is_users_own(module: str, path: Path) -> bool:
    installed = path.is_relative_to(sysconfig.get_path("stdlib")) or {"site-packages", "dist-packages"} & {*path.parts}
    return path.is_file() and not installed and module.partition(".")[0] != "llm_foundry"
