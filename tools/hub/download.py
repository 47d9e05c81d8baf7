"""A repository's files at one commit, into a folder or the Hub's cache.

The folder is no stage, since a repository may have a manifest of its own. It has a `.foundry/` until the last file is
there, so that no script takes half a data set for the whole.

`.download.json` (version 1) records the repository, the commit and the files' sizes.
"""

import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

from llm_foundry.shared.stages.integrity import stat_sizes
from llm_foundry.shared.stages.lock import lock_output
from llm_foundry.shared.stages.manifest import MANIFEST, STATE_DIR
from llm_foundry.shared.stages.versions import read_versioned
from llm_foundry.shared.utils.errors import FoundryError, UserError
from llm_foundry.shared.utils.files import fsync, read_json, write_json
from llm_foundry.shared.utils.hub import HubRepo
from llm_foundry.shared.utils.logs import log
from llm_foundry.shared.utils.progress import show_progress
from llm_foundry.tools.hub.selection import filter_names

FORMAT_VERSION = 1
RECORD = ".download.json"


@dataclass(frozen=True)
class DownloadOptions:
    """Settings of tools/download.py."""

    repo: HubRepo
    revision: str = "main"
    output: Path | None = None
    include: list[str] | None = None
    exclude: list[str] | None = None
    workers: int = 8
    overwrite: bool = False
    dry_run: bool = False


def download(options: DownloadOptions) -> None:
    repo, root = options.repo, options.output
    with repo.translate_errors():
        commit = repo.api.repo_info(repo.name, repo_type=repo.kind, revision=options.revision).sha
        there = repo.list_files(commit)
    names = [name for name in there if name != RECORD and not {STATE_DIR, ".."} & set(PurePosixPath(name).parts)]
    for pattern in options.include or ():
        if not filter_names(names, [pattern], None):
            raise UserError(f"No file of {repo} matches '{pattern}'. It has such as: {', '.join(names[:10])}.")
    if not (sizes := {name: there[name].size for name in filter_names(names, options.include, options.exclude)}):
        raise UserError(f"--exclude leaves no file of {repo}.")
    record = {"format_version": FORMAT_VERSION, "repository": str(repo), "commit": commit, "files": sizes}
    stale = _find_stale(root, record, options.overwrite) if root else []
    missing = [name for name in sizes if not root or name in stale or not (root / name).exists()]
    size = sum(sizes[name] for name in missing)
    print(f"{repo} at {commit}: {len(missing):,} of {len(sizes):,} file(s) to fetch, {size:,} bytes", flush=True)
    if options.dry_run:
        print("".join(f"  remove {name}\n" for name in stale), end="")
        print("".join(f"  fetch {name}, {sizes[name]:,} bytes\n" for name in missing), end="")
        return
    if root and (missing or (root / STATE_DIR).exists()):
        _download_to_folder(root, record, stale, missing, options)
    elif not root:
        with repo.translate_errors():
            patterns = {"allow_patterns": options.include, "ignore_patterns": options.exclude}
            # By the revision's name, which the cache must know for offline nodes.
            place = {"repo_type": repo.kind, "revision": options.revision}
            root = Path(repo.api.snapshot_download(repo.name, max_workers=options.workers, **place, **patterns))
    if stat_sizes(root, sizes) != sizes:  # the client falls back to what it has when the network goes
        raise FoundryError(f"{root} is incomplete. The same command continues it.")
    log.info(f"Finished {root}")


def _find_stale(root: Path, record: dict[str, Any], overwrite: bool) -> list[str]:
    """Return the files of an earlier download that must go. Anyone else's are never replaced."""
    if root.exists() and not root.is_dir():
        raise UserError(f"--output {root} is a file. It must be a folder.")
    is_ours = (root / RECORD).exists()
    looks_like_stage = (root / STATE_DIR).exists() or (root / MANIFEST).exists()
    if (root / STATE_DIR / "written").exists() or (looks_like_stage and not is_ours):
        raise UserError(f"{root} is a stage's output. Choose another --output.")
    earlier: dict[str, Any] = record | {"files": {}}
    if is_ours:
        earlier = read_versioned(root / RECORD, FORMAT_VERSION)
    for name in record["files"]:
        if name not in earlier["files"] and os.path.lexists(root / name):
            raise UserError(f"{root / name} is in the way, and no download wrote it. Move it, or change --output.")
    present = {name: size for name, size in stat_sizes(root, earlier["files"]).items() if size is not None}
    if (earlier["repository"], earlier["commit"]) != (record["repository"], record["commit"]):
        stale, problem = list(present), f"{root} holds {earlier['repository']} at --revision {earlier['commit']}"
    else:
        stale = [name for name, size in present.items() if size != record["files"].get(name, size)]
        problem = f"{root / ''.join(stale[:1])} has changed since its download"
    if stale and not overwrite:
        raise UserError(f"{problem}. Choose another --output, or replace it with --overwrite.")
    return stale


def _download_to_folder(
    root: Path, record: dict[str, Any], stale: list[str], missing: list[str], options: DownloadOptions
) -> None:
    repo, sizes = options.repo, record["files"]
    earlier = read_json(root / RECORD) if (root / RECORD).exists() else None
    if earlier is None:
        write_json(root / RECORD, record)  # first, so that a kill leaves no .foundry/ that looks like a stage's
    (root / STATE_DIR).mkdir(exist_ok=True)

    def fetch(name: str) -> int:
        place = {"repo_type": repo.kind, "revision": record["commit"], "local_dir": root / STATE_DIR / "fetched"}
        fsync(path := Path(repo.api.hf_hub_download(repo.name, name, **place)))
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        path.replace(root / name)
        return int(sizes[name])

    with lock_output(root / STATE_DIR / "lock", root):
        shutil.rmtree(root / STATE_DIR / "fetched", ignore_errors=True)
        for name in stale:
            (root / name).unlink()
        kept = {name: size for name, size in (earlier or record)["files"].items() if (root / name).exists()}
        write_json(root / RECORD, record | {"files": kept | sizes})
        done = 0
        with (
            repo.translate_errors(),
            show_progress("download", sum(sizes[name] for name in missing)) as report,
            ThreadPoolExecutor(options.workers) as pool,
        ):
            for size in pool.map(fetch, missing):
                report(done := done + size)
    shutil.rmtree(root / STATE_DIR)
