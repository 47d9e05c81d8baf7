"""The finished output that --overwrite is replacing. It waits in a hidden folder until the new one is finished.

Its manifest leaves first and returns last, and a file of it that is not in the hidden folder has yet to be moved. So
either move can be killed and run again.
"""

import shutil
from pathlib import Path

from llm_foundry.shared.stages.manifest import MANIFEST, STATE_DIR, Manifest, find_manifest
from llm_foundry.shared.stages.output_dir import OutputDir

REPLACED = f"{STATE_DIR}/replaced"


def find_replaced(root: Path) -> Manifest | None:
    return find_manifest(root / REPLACED)


def set_aside(root: Path, manifest_path: Path) -> None:
    """Move the output that `manifest_path` describes out of the way, or finish doing so."""
    if manifest_path.exists():
        discard_replaced(root)
        (root / REPLACED).mkdir()
        manifest_path.replace(root / REPLACED / MANIFEST)
    if manifest := find_replaced(root):
        _move(manifest, root, root / REPLACED)


def restore_replaced(root: Path) -> None:
    """Drop the unfinished work, and make the replaced output the folder's again."""
    manifest, folder = find_replaced(root), OutputDir(root)
    assert manifest is not None
    _move(manifest, root, root / REPLACED)
    folder.prepare()
    folder.remove_except(set())
    folder.add_to_ledger([*manifest["files"], *manifest["logs"]])
    folder.clear_work()
    _move(manifest, root / REPLACED, root)
    (root / REPLACED / MANIFEST).replace(root / MANIFEST)
    discard_replaced(root)


def discard_replaced(root: Path) -> None:
    (root / REPLACED / MANIFEST).unlink(missing_ok=True)
    shutil.rmtree(root / REPLACED, ignore_errors=True)


def _move(manifest: Manifest, source: Path, target: Path) -> None:
    for name in filter(OutputDir.is_inside, [*manifest["files"], *manifest["logs"]]):
        if (source / name).is_file() and not (target / name).exists():
            (target / name).parent.mkdir(parents=True, exist_ok=True)
            (source / name).replace(target / name)
