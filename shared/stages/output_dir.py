"""A stage's output folder. Its ledger lists the files that this project wrote, and a marker records a finished unit.

A name enters the ledger before its file appears, so after any crash the ledger covers all our files. Only
those are ever replaced or removed. Each process has its own ledger file, since appends from several nodes
to one file are not safe on every file system.
"""

import json
import os
import shutil
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any, BinaryIO, Generic, TypeVar

from llm_foundry.shared.stages.integrity import stat_sizes
from llm_foundry.shared.stages.manifest import STATE_DIR
from llm_foundry.shared.utils.errors import UserError
from llm_foundry.shared.utils.files import atomic_write, fsync, write_json
from llm_foundry.shared.utils.hashes import store_hash

WORK = f"{STATE_DIR}/work"  # intermediate files, removed when the stage finishes


T = TypeVar("T")


@dataclass(frozen=True)
class WorkItem(Generic[T]):
    """A unit of work, as a folder keeps track of it."""

    name: str
    key: str
    """Changes whenever the unit's result would."""
    size: int
    unit: T


class OutputDir:
    """A stage's output folder: its files, the ledger of them, and the markers of finished units."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.work = root / WORK
        self._ledgers = root / STATE_DIR / "written"
        self._ledger = self._ledgers / uuid.uuid4().hex
        self._created: list[str] = []

    def prepare(self) -> None:
        for folder in (self._ledgers, self.work / "done"):
            folder.mkdir(parents=True, exist_ok=True)

    @contextmanager
    def create(self, name: str) -> Iterator[BinaryIO]:
        """Write a file, which appears only if the block ends without an error."""
        with atomic_write(self.reserve(name), self.work) as file:
            yield file

    def write_text(self, name: str, text: str) -> None:
        """Write a whole file in UTF-8. A lone surrogate, as in a path's undecodable byte, is written as its escape."""
        with self.create(name) as file:
            file.write(text.encode(errors="backslashreplace"))

    @contextmanager
    def staging(self) -> Iterator[Path]:
        """Give a library a folder to save to, and move its files in if the block ends without an error."""
        staged = self.work / "staged"
        shutil.rmtree(staged, ignore_errors=True)
        staged.mkdir()
        yield staged
        names = sorted(path.relative_to(staged).as_posix() for path in staged.rglob("*") if path.is_file())
        targets = {name: self.reserve(name) for name in names}  # all are checked before any is moved
        for name, target in targets.items():
            fsync(staged / name)
            (staged / name).replace(target)

    def reserve(self, name: str) -> Path:
        """Enter a name in the ledger and return its path. Someone else's file there is an error."""
        path = self.root / name
        if not name.startswith(WORK):
            if os.path.lexists(path) and name not in self.list_owned():
                raise UserError(
                    f"{path} is in the way, and this project did not write it. Move it, or choose another --output."
                )
            self.add_to_ledger([name])
        path.parent.mkdir(parents=True, exist_ok=True)
        self._created.append(name)
        return path

    def add_to_ledger(self, names: Iterable[str]) -> None:
        with self._ledger.open("a", encoding="utf-8") as ledger:
            ledger.write("".join(f"{name}\n" for name in names))
            ledger.flush()
            os.fsync(ledger.fileno())

    def list_owned(self) -> set[str]:
        # A line that a crash left without its newline never got a file.
        lines = (line for path in self._ledgers.glob("*") for line in path.read_text("utf-8").split("\n")[:-1])
        return set(filter(self.is_inside, lines))

    @staticmethod
    def is_inside(name: str) -> bool:
        return bool(name) and name[0] != "/" and ".." not in PurePosixPath(name).parts

    def remove_except(self, names: set[str]) -> None:
        """Remove all our other files, and fold the ledgers into one."""
        owned = self.list_owned()
        for name in owned - names:
            (self.root / name).unlink(missing_ok=True)
        with atomic_write(self._ledgers / "all", self.work) as ledger:
            ledger.write("".join(f"{name}\n" for name in sorted(owned & names)).encode())
        for path in self._ledgers.iterdir():
            if path.name != "all":
                path.unlink()

    def abandon(self) -> None:
        """Remove all that is ours, and the folders that this leaves empty."""
        parents = {(self.root / name).parent for name in self.list_owned()}
        self.remove_except(set())
        shutil.rmtree(self.root / STATE_DIR, ignore_errors=True)
        for folder in sorted(parents | {self.root}, reverse=True):
            with suppress(OSError):
                folder.rmdir()

    def clear_work(self) -> None:
        shutil.rmtree(self.work, ignore_errors=True)

    def mark_done(self, name: str, key: str, result: dict[str, Any]) -> None:
        """Record a unit's result and the files that this object created for it."""
        marker = {"key": key, "result": result, "files": stat_sizes(self.root, self._created)}
        write_json(self.work / "done" / f"{name}.json", marker, self.work)
        # Hashed now, while they are in the page cache, they need no second read for the manifest's checksums.
        for created in self._created:
            if not created.startswith((WORK, "logs/")) and (self.root / created).is_file():
                store_hash(self.root / created)

    def get_result(self, name: str, key: str) -> dict[str, Any] | None:
        """Return a unit's result, unless it is missing, is for other work, or has lost a file."""
        marker = self._read_marker(self.work / "done" / f"{name}.json")
        if marker and marker["key"] == key and stat_sizes(self.root, marker["files"]) == marker["files"]:
            return dict(marker["result"])
        return None

    def forget(self, name: str) -> None:
        (self.work / "done" / f"{name}.json").unlink(missing_ok=True)

    def forget_unless(self, is_valid: Callable[[str], bool]) -> None:
        """Forget the units whose keys are not valid."""
        for path in (self.work / "done").glob("*.json"):
            if (marker := self._read_marker(path)) and not is_valid(marker["key"]):
                path.unlink()

    def list_markers(self) -> list[dict[str, Any]]:
        return [marker for path in (self.work / "done").glob("*.json") if (marker := self._read_marker(path))]

    @staticmethod
    def _read_marker(path: Path) -> dict[str, Any] | None:
        try:
            return dict(json.loads(path.read_bytes()))
        except (FileNotFoundError, ValueError):
            return None
