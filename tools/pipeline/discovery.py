"""Finding the stages below a folder, finished or not, without a look at their many data files."""

import os
from collections.abc import Iterator
from pathlib import Path

from llm_foundry.evals.results.store import SCORES
from llm_foundry.shared.stages.manifest import STATE_DIR, find_manifest
from llm_foundry.shared.utils.errors import UserError

_OWN_FOLDERS = ("data", "rejected", "logs", "signatures", "milestones", "results", "entries", "failures")


def find_stage_dirs(root: Path, depth: int, nested: bool = True) -> Iterator[Path]:
    """Yield each once, whatever links lead to it. `nested` includes those inside another, such as a split's halves."""
    seen: set[Path] = set()

    def visit(folder: Path, depth: int) -> Iterator[Path]:
        if (real := folder.resolve()) in seen or not os.access(folder, os.R_OK | os.X_OK):
            return
        seen.add(real)
        if is_stage := _is_stage(folder):
            yield folder
        if depth and (nested or not is_stage):
            with os.scandir(folder) as entries:
                names = sorted(entry.name for entry in entries if _is_folder(entry))
            for name in sorted(names, key=lambda name: (folder / name).is_symlink()):  # a real name before a link to it
                if not name.startswith(".") and not (is_stage and name in _OWN_FOLDERS):
                    yield from visit(folder / name, depth - 1)

    return visit(root, depth)


def _is_folder(entry: os.DirEntry[str]) -> bool:
    return os.path.isdir(entry) if entry.is_symlink() else entry.is_dir()  # only a link costs a system call


def _is_stage(folder: Path) -> bool:
    try:
        is_evaluation = (folder / SCORES).exists() and (folder / "entries").is_dir()  # it keeps no state folder
        return is_evaluation or (folder / STATE_DIR).exists() or find_manifest(folder) is not None
    except (UserError, OSError, RecursionError):  # whoever reads its manifest says what is wrong with it
        return True
