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


@dataclass(frozen=True)
class UserParser:
    path: Path
    identity: str
    config: dict[str, Any]
    subsets: list[str] | None = None
    """The only ones that it may name, if it declares them."""

    @classmethod
    def of(cls, name: str, config_text: str | None) -> "UserParser":
        shipped = {path.stem: path for path in _SHIPPED.glob("[a-z]*.py")}
        if not (path := shipped.get(name.replace("-", "_"), Path(name).absolute())).is_file():
            raise UserError(f"--parser {name} is no Python file, nor one that ships. {suggest(name, shipped)}".strip())
        parser = cls(path, identify_file(path), _read_config(config_text))
        with parser._explained("failed to load"):
            module, _ = _module(path, parser.identity)
        if not callable(getattr(module, "parse", None)):
            raise UserError(f"{path} has no function parse(row, config).")
        with parser._explained("refuses its --parser-config"):
            getattr(module, "validate", lambda config: None)(parser.config)
            declared = list(map(str, module.subsets(parser.config))) if hasattr(module, "subsets") else None
        return cls(path, parser.identity, parser.config, declared)

    def contents(self) -> dict[str, str]:
        """Return entries of `StageJob.contents`: the file, and the user's own modules that it imports as it loads."""
        helpers = _module(self.path, self.identity)[1]
        return hash_by_identity(self.path) | {f"the module {name}": hash_file(path) for name, path in helpers.items()}

    def __call__(self, row: dict[str, Any], record_id: str) -> tuple[Any, dict[str, Any] | None]:
        """Return the subset, or None, and the row, or None to drop it."""
        with self._explained(f"failed on record {record_id}"):
            answer = _module(self.path, self.identity)[0].parse(row, self.config)
        subset, parsed = answer if isinstance(answer, tuple) and len(answer) == 2 else (None, answer)
        if not isinstance(parsed, dict | None):
            raise UserError(f"{self.path} returned {type(parsed).__name__}. Return a dict, (subset, dict) or None.")
        if subset is not None and self.subsets is not None and str(subset) not in self.subsets:
            raise UserError(f"{self.path} sent record {record_id} to '{subset}', which subsets() does not declare.")
        return subset, parsed and {str(key): value for key, value in parsed.items()}

    @contextmanager
    def _explained(self, what: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            lines = [
                frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(self.path)
            ]
            place = f", line {lines[-1]}," if lines else ""
            raise UserError(f"{self.path}{place} {what}: {type(error).__name__}: {first_line(error)}.") from None


def _read_config(text: str | None) -> dict[str, Any]:
    if not text:
        return {}
    is_inline = text.lstrip().startswith("{")
    values = parse_config(os.fsencode(text), ".json", "--parser-config") if is_inline else read_config(Path(text))
    return dict(json.loads(json.dumps(values, default=str)))  # as the manifest will hold it


@functools.cache
def _module(path: Path, identity: str) -> tuple[Any, dict[str, Path]]:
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
