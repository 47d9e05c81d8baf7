"""The agent's file tools."""

import os
import re
from pathlib import Path


class FileTools:
    """Reads, writes and searches files, inside one folder only."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder.resolve()

    def read_file(self, path: str) -> str:
        return self._resolve(path).read_bytes().decode(errors="replace")

    def write_file(self, path: str, content: str) -> None:
        target, data = self._resolve(path), content.encode()
        target.parent.mkdir(parents=True, exist_ok=True)
        target.write_bytes(data)

    def edit_file(self, path: str, old: str, new: str) -> None:
        content = self._resolve(path).read_bytes().decode()
        if (count := content.count(old)) != 1:
            raise ValueError(f"{old!r} is in {path} {count} times, and must be there once")
        self.write_file(path, content.replace(old, new))

    def list_files(self, path: str = ".") -> list[str]:
        return sorted(entry.name + "/" * entry.is_dir() for entry in self._resolve(path).iterdir())

    def find_files(self, pattern: str) -> list[str]:
        if os.path.isabs(pattern) or ".." in Path(pattern).parts:
            raise _outside_error(pattern)
        paths = filter(self._is_inside, self._folder.glob(pattern))
        return sorted(str(path.relative_to(self._folder)) for path in paths)

    def grep(self, regex: str, pattern: str = "**/*") -> list[str]:
        wanted, found = re.compile(regex), []
        for name in self.find_files(pattern):
            if (self._folder / name).is_file():
                lines = enumerate(self.read_file(name).splitlines(), 1)
                found += [f"{name}:{number}:{line}" for number, line in lines if wanted.search(line)]
        return found

    def _is_inside(self, path: Path) -> bool:
        return Path(os.path.realpath(path)).is_relative_to(self._folder)

    def _resolve(self, path: str) -> Path:
        if not self._is_inside(self._folder / path):
            raise _outside_error(path)
        return Path(os.path.realpath(self._folder / path))


def _outside_error(path: str) -> PermissionError:
    return PermissionError(f"{path} is outside the working folder")
