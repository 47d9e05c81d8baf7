"""Lists the files that a path, a glob or a URL stands for, and those below it that are skipped."""

import glob
import json
import os
import posixpath
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from llm_foundry.shared.inputs.options import InputOptions
from llm_foundry.shared.inputs.sources import guess_format
from llm_foundry.shared.stages.integrity import check_sizes
from llm_foundry.shared.stages.manifest import MANIFEST, STATE_DIR, Manifest, parse_manifest, unfinished_error
from llm_foundry.shared.stages.output_dir import OutputDir
from llm_foundry.shared.utils.errors import UserError, suggest
from llm_foundry.shared.utils.files import escape_glob, find_existing_prefix
from llm_foundry.shared.utils.remote_fs import open_fs

_MAGIC = re.compile(r"[*?\[]")
_NOT_DATA = re.compile(r"(?i)(readme|licen[cs]e|notice|changelog)(\.\w+)?|(dataset_infos?|manifest)\.json|_success")


@dataclass(frozen=True, eq=False)
class FinishedStage:
    """A finished stage's folder."""

    root: str
    manifest: Manifest

    @cached_property
    def files_below(self) -> dict[str, list[str]]:
        """For each of its files and folders, the files in it."""
        found = defaultdict(list)
        for name in self.manifest["files"]:
            parts = name.split("/")
            for depth in range(1, len(parts) + 1):
                found["/".join(parts[:depth])].append(name)
        return dict(found)


class ListedFile(NamedTuple):
    """A file that was found under an input, and the stage that it belongs to, if any."""

    path: str
    name: str
    size: int
    identity: dict[str, Any] | None = None
    """Of the part of a stage that it is in."""
    stage: FinishedStage | None = None
    name_in_stage: str = ""
    of_split: bool = False
    listed: str | None = None


class ListingCache:
    """What the listings of all inputs share, since a shell turns a glob into thousands of them."""

    def __init__(self, output: Path | None) -> None:
        self.output = output and os.path.realpath(output)
        self.written = {MANIFEST, *(name.split("/")[0] for name in (OutputDir(output).list_owned() if output else ()))}
        self.stages: dict[tuple[Any, str], FinishedStage | None] = {}


class FileLister:
    """Lists the data files of one path, glob or URL."""

    def __init__(self, location: str, options: InputOptions, known: ListingCache) -> None:
        self.location, self.split, self.archives = location, options.split, options.expects == "archives"
        self.local, self.pdfs = "://" not in location, options.pdf
        self.system, path = open_fs(location)
        self.path = path.rstrip("/") or "/"
        self.known = known
        self.passed_over: list[str] = []
        self.visited: set[str] = set()

    def find(self) -> list[ListedFile]:
        if self.location.startswith(("http://", "https://")):  # one file, whose query may be a secret
            name = posixpath.basename(urlsplit(self.location).path)
            return [ListedFile(self.location, name, self._size(self.location))]
        if self.system.exists(self.path):  # before globbing, so that brackets in a name are just brackets
            base = self.path if self.system.isdir(self.path) else posixpath.dirname(self.path)
            files = list(self._given(self.path, base))
        elif magic := _MAGIC.search(self.path, len(find_existing_prefix(self.path)) if self.local else 0):
            base = posixpath.dirname(self.path[: magic.start()])
            matches = glob.glob(escape_glob(self.path), recursive=True) if self.local else self.system.glob(self.path)
            if not matches:
                raise UserError(f"No file matches {self.location}.")
            found = {file.path: file for match in sorted(matches) for file in self._given(match, base, True)}
            files = list(found.values())
        else:
            raise UserError(f"{self.location}: no such file or folder. {self._hint()}".strip())
        if self.local:
            return files
        return [file._replace(path=self.system.unstrip_protocol(file.path)) for file in files]

    @property
    def is_folder(self) -> bool:
        return not self.location.startswith(("http://", "https://")) and bool(self.system.isdir(self.path))

    def _hint(self) -> str:
        parent, name = posixpath.split(self.path)
        if not self.local:
            return ""
        if os.path.isdir(parent or "."):
            hint = suggest(name, os.listdir(parent or "."))
            return hint if hint.startswith("Did") else ""
        return f"For a Hub data set, write hf://datasets/{self.path}." if self.path.count("/") == 1 else ""

    def _given(self, path: str, base: str, matched: bool = False) -> Iterator[ListedFile]:
        """Yield the files of a path that the user named, which may lie anywhere inside a stage."""
        whole = os.path.abspath(path) if self.local else path
        if matched and self._is_own_output(path):
            return
        parts = whole.split("/")
        for depth in range(max(1, len(parts) - 3), len(parts)):
            root, below = "/".join(parts[:depth]), "/".join(parts[depth:])
            if parts[depth] in ("data", "rejected") and (stage := self._stage(root)):
                if below in stage.files_below or not matched:
                    yield from self._in_stage(stage, below, "")
                    self._pass_over_strangers(stage, below, base)
                else:
                    self.passed_over.append(_relative_name(path, base))
                return
        if self.system.isdir(path):
            yield from self._in_folder(path, base)
        elif matched and not self._is_data(path):
            self.passed_over.append(_relative_name(path, base))
        elif self.local and not os.path.isfile(path):
            raise UserError(f"{path} is not a regular file. A stage must be able to read its input again.")
        else:
            yield ListedFile(path, _relative_name(path, base), self._size(path))

    def _in_folder(self, folder: str, base: str) -> Iterator[ListedFile]:
        if self.local:
            if (real := os.path.realpath(folder)) in self.visited:
                return
            self.visited.add(real)
            names = os.listdir(folder)
        else:
            names = [posixpath.basename(name.rstrip("/")) for name in self.system.ls(folder, detail=False)]
        is_output = self.local and real == self.known.output and folder != self.path
        if not is_output and (MANIFEST in names or STATE_DIR in names) and (stage := self._stage(folder)):
            yield from self._in_stage(stage, "data", _relative_name(folder, base))
            self._pass_over_strangers(stage, "", base)
        elif "dataset_dict.json" in names:
            splits = json.loads(self.system.cat_file(f"{folder}/dataset_dict.json"))["splits"]
            if (split := self.split or "train") not in splits:
                raise UserError(f"{folder} has no split '{split}'. Set --split to one of: {', '.join(splits)}.")
            yield from (file._replace(of_split=True) for file in self._in_folder(f"{folder}/{split}", base))
            self._pass_over(folder, set(names) - {split, "dataset_dict.json"}, base)
        elif "state.json" in names and "dataset_info.json" in names:
            # Cache files of `datasets` lie beside these, and would repeat the rows.
            state = json.loads(self.system.cat_file(f"{folder}/state.json"))
            own = [entry["filename"] for entry in state["_data_files"]]
            for path in (f"{folder}/{name}" for name in own):
                yield ListedFile(path, _relative_name(path, base), self._size(path))
            self._pass_over(folder, set(names) - {*own, "state.json", "dataset_info.json"}, base)
        else:
            self._pass_over(folder, {name for name in names if name.startswith((".", "__MACOSX"))} - {STATE_DIR}, base)
            for path in (f"{folder}/{name}" for name in sorted(names) if not name.startswith((".", "__MACOSX"))):
                if is_output and self._is_own_output(path):
                    continue
                if self.system.isdir(path):
                    yield from self._in_folder(path, base)
                elif self._is_data(path):
                    yield ListedFile(path, _relative_name(path, base), self._size(path))
                else:
                    self.passed_over.append(_relative_name(path, base))

    def _pass_over(self, folder: str, names: set[str], base: str) -> None:
        self.passed_over += [_relative_name(f"{folder}/{name}", base) for name in sorted(names)]

    def _pass_over_strangers(self, stage: FinishedStage, below: str, base: str) -> None:
        """Note the files in a stage's folder that the stage did not write."""
        if below in stage.manifest["files"]:
            return
        folder = f"{stage.root}/{below}".rstrip("/")
        root = os.path.abspath(stage.root) if self.local else stage.root
        names = {path.removeprefix(root).lstrip("/") for path in self.system.find(folder)}
        others = names - {MANIFEST, *stage.manifest["files"]}
        self._pass_over(stage.root, {name for name in others if not name.startswith((STATE_DIR, "logs/"))}, base)

    def _is_own_output(self, path: str) -> bool:
        """Tell whether an earlier run of this very stage wrote `path`."""
        real = Path(os.path.realpath(path))
        if not (self.known.output and real.is_relative_to(self.known.output)):
            return False
        below = real.relative_to(self.known.output).parts
        return not below or below[0] in self.known.written

    def _stage(self, folder: str) -> FinishedStage | None:
        """Return None for a folder that is no stage, and refuse one that is unfinished."""
        if (key := (self.system, folder)) not in self.known.stages:
            path = f"{folder}/{MANIFEST}"
            manifest = parse_manifest(self.system.cat_file(path), path) if self.system.isfile(path) else None
            if manifest is None and self.system.isdir(f"{folder}/{STATE_DIR}"):
                raise unfinished_error(folder)
            self.known.stages[key] = FinishedStage(folder, manifest) if manifest else None
        return self.known.stages[key]

    def _in_stage(self, stage: FinishedStage, below: str, prefix: str) -> Iterator[ListedFile]:
        root, manifest = stage.root, stage.manifest
        kind, what = ("archives", "web archives") if self.archives else ("records", "text records")
        if manifest["kind"] != kind and not below.startswith("rejected"):
            raise UserError(f"{root} is the output of {manifest['script']}, which holds no {what}.")
        if not (names := stage.files_below.get(below)):
            raise UserError(f"{root}/{below} holds no documents. Its {MANIFEST} says what was rejected, and why.")
        paths = {name: f"{root}/{name}" for name in names}
        sizes = {name: self._size(path) if self.system.isfile(path) else None for name, path in paths.items()}
        check_sizes(manifest, sizes, root)
        identity = {"fingerprint": manifest["fingerprint"], "part": below}
        for name, path in paths.items():
            yield ListedFile(path, posixpath.join(prefix, name), manifest["files"][name], identity, stage, name)

    def _size(self, path: str) -> int:
        return os.path.getsize(path) if self.local else int(self.system.size(path))

    def _is_data(self, path: str) -> bool:
        kind = guess_format(path)
        wanted = kind is not None and (kind == "warc", kind == "pdf") == (self.archives, self.pdfs)
        return wanted and not _NOT_DATA.fullmatch(posixpath.basename(path))


def _relative_name(path: str, base: str) -> str:
    # Archives from old systems have names that are not UTF-8.
    return os.fsencode(path.removeprefix(base).lstrip("/")).decode(errors="backslashreplace")
