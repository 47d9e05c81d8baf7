"""From the words after `--input` to files, in an order that depends on their names alone."""

import glob
import json
import os
import posixpath
import re
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from llm_foundry.shared.errors import UserError, suggest
from llm_foundry.shared.files import as_glob, existing_start
from llm_foundry.shared.flags import InputOptions
from llm_foundry.shared.folder import Folder
from llm_foundry.shared.inputs import remote
from llm_foundry.shared.inputs.sources import Source, file_system, format_by_name, inspect_source
from llm_foundry.shared.logs import log
from llm_foundry.shared.manifest import MANIFEST, STATE, Manifest, check_sizes, parse_manifest, unfinished
from llm_foundry.shared.portion import Portion, split_portion

_MAGIC = re.compile(r"[*?\[]")
_NOT_DATA = re.compile(
    r"(readme|licen[cs]e|notice|changelog)(\.\w+)?|(dataset_infos?|manifest)\.json|_success", re.IGNORECASE
)


@dataclass(frozen=True)
class Input:
    """What one word after `--input` stands for."""

    spec: str
    portion: Portion
    sources: list[Source]
    identities: list[dict[str, Any]]
    has_splits: bool

    @classmethod
    def of(cls, spec: str, sources: list[Source]) -> "Input":
        return cls(spec, Portion(), sources, [source.identity() for source in sources], has_splits=False)


class _Found(NamedTuple):
    path: str
    name: str
    size: int
    stage: dict[str, Any] | None = None
    of_split: bool = False


def discover(options: InputOptions, output: Path | None = None) -> list[Input]:
    """Find every input's files. `output` is passed over where it lies inside an input folder."""
    if options.download_only:  # local inputs need nothing, and may be outputs that are not made yet
        return [_discover_one(spec, options, output) for spec in options.input if "://" in spec]
    inputs = [_discover_one(spec, options, output) for spec in options.input]
    if options.subset and not any(map(remote.is_hub_data_set, (found.spec for found in inputs))):
        raise UserError("--subset is for hf://datasets/OWNER/NAME. Otherwise, give the subset's folder as --input.")
    if options.split and not any(found.has_splits for found in inputs):
        raise UserError("--split is for Hub data sets and saved ones. Otherwise, give the split's files as --input.")
    seen: dict[str, list[Portion]] = {}
    for found in inputs:
        for source in found.sources:
            others = seen.setdefault(os.path.realpath(source.location), [])
            if any(map(found.portion.overlaps, others)):
                raise UserError(f"{source.location} is given twice in --input, which would double its records.")
            others.append(found.portion)
    return inputs


def _discover_one(spec: str, options: InputOptions, output: Path | None) -> Input:
    location, portion = split_portion(spec)
    if "://" not in location:
        files = _Finder(os.path.expanduser(location), options, output).find()
    elif not options.download_only and (copies := remote.downloaded(location, options)):
        files = [_Found(path, name, os.path.getsize(path), stage) for path, name, stage in copies]
    else:
        with remote.explained(location):
            files = _find_remote(location, options)
        if options.download_only:
            remote.download([(file.path, file.name, file.stage) for file in files], location, options)
    archives = options.expects == "archives"
    if not files:
        kinds = "WARC or WET" if archives else "PDF" if options.pdf else "JSON, Parquet, Arrow, CSV or text"
        raise UserError(f"{location} holds no documents: it has no {kinds} file.")
    with ThreadPoolExecutor(8) as pool:  # on Lustre and on object stores, the time goes into waiting
        sources = list(pool.map(lambda file: inspect_source(file.path, file.name, file.size), files))
    if wrong := [source.location for source in sources if (source.format == "warc") != archives]:
        problem = "is no .warc or .wet file" if archives else "is a web archive. Get its text with data/cc/extract.py"
        raise UserError(f"{wrong[0]} {problem}.")
    if wrong := [source.location for source in sources if (source.format == "pdf") != options.pdf]:
        problem = "is no .pdf file" if options.pdf else "is a PDF. Get its text with data/formatting/convert.py --pdf"
        raise UserError(f"{wrong[0]} {problem}.")
    if archives and not portion.whole:
        raise UserError(f"{spec}: archives are read whole. Give fewer files instead.")
    identities: list[dict[str, Any]] = []
    for file, source in zip(files, sources, strict=True):
        identity = (file.stage or source.identity()) | portion.identity()
        if not (file.stage and identity in identities[-1:]):
            identities.append(identity)
    has_splits = remote.is_hub_data_set(location) or any(file.of_split for file in files)
    return Input(location, portion, sources, identities, has_splits)


def _find_remote(location: str, options: InputOptions) -> list[_Found]:
    if (urls := remote.hub_files(location, options)) is None:
        return _Finder(location, options, None).find()
    return [
        file._replace(name=name)
        for url, name in urls
        for file in _Finder(url, replace(options, split=None), None).find()
    ]


class _Finder:
    def __init__(self, location: str, options: InputOptions, output: Path | None) -> None:
        self.location, self.split, self.archives = location, options.split, options.expects == "archives"
        self.local, self.pdfs = "://" not in location, options.pdf
        self.system, path = file_system(location)
        self.path = path.rstrip("/") or "/"
        self.output = output and os.path.realpath(output)
        self.written = {MANIFEST, *(name.split("/")[0] for name in (Folder(output).owned() if output else ()))}
        self.passed_over: list[str] = []
        self.visited: set[str] = set()

    def find(self) -> list[_Found]:
        if self.location.startswith(("http://", "https://")):  # one file, whose query may be a secret
            return [_Found(self.location, posixpath.basename(urlsplit(self.location).path), self._size(self.location))]
        if self.system.exists(self.path):  # before globbing, so that brackets in a name are just brackets
            base = self.path if self.system.isdir(self.path) else posixpath.dirname(self.path)
            files = list(self._given(self.path, base))
            if self.system.isdir(self.path) and not all(file.stage for file in files):
                # Stages inside a folder of raw files were most likely made from those.
                self.passed_over += [file.name for file in files if file.stage]
                files = [file for file in files if not file.stage]
        elif magic := _MAGIC.search(self.path, len(existing_start(self.path)) if self.local else 0):
            base = posixpath.dirname(self.path[: magic.start()])
            matches = glob.glob(as_glob(self.path), recursive=True) if self.local else self.system.glob(self.path)
            if not matches:
                raise UserError(f"No file matches {self.location}.")
            found = {file.path: file for match in sorted(matches) for file in self._given(match, base, True)}
            files = list(found.values())
        else:
            raise UserError(f"{self.location}: no such file or folder. {self._hint()}".strip())
        if self.passed_over:
            names = ", ".join(self.passed_over[:3])
            log.warning(
                f"{self.location}: passed over {len(self.passed_over)} file(s) that are not its raw data: {names}"
            )
        if self.local:
            return files
        return [file._replace(path=self.system.unstrip_protocol(file.path)) for file in files]

    def _hint(self) -> str:
        parent, name = posixpath.split(self.path)
        if not self.local:
            return ""
        if os.path.isdir(parent or "."):
            hint = suggest(name, os.listdir(parent or "."))
            return hint if hint.startswith("Did") else ""
        return f"For a Hub data set, write hf://datasets/{self.path}." if self.path.count("/") == 1 else ""

    def _given(self, path: str, base: str, matched: bool = False) -> Iterator[_Found]:
        """Yield the files of a path that the user named, which may lie anywhere inside a stage."""
        whole = os.path.abspath(path) if self.local else path
        if matched and self._is_own_output(path):
            return
        parts = whole.split("/")
        for depth in range(max(1, len(parts) - 3), len(parts)):
            root, below = "/".join(parts[:depth]), "/".join(parts[depth:])
            if parts[depth] in ("data", "rejected") and (manifest := self._manifest(root)):
                yield from self._in_stage(root, manifest, below, "")
                return
        if self.system.isdir(path):
            yield from self._in_folder(path, base)
        elif matched and not self._is_data(path):
            self.passed_over.append(_below(path, base))
        elif self.local and not os.path.isfile(path):
            raise UserError(f"{path} is not a regular file. A stage must be able to read its input again.")
        else:
            yield _Found(path, _below(path, base), self._size(path))

    def _in_folder(self, folder: str, base: str) -> Iterator[_Found]:
        if self.local:
            if (real := os.path.realpath(folder)) in self.visited:
                return
            self.visited.add(real)
            names = os.listdir(folder)
        else:
            names = [posixpath.basename(name.rstrip("/")) for name in self.system.ls(folder, detail=False)]
        is_output = self.local and real == self.output and folder != self.path
        if not is_output and (MANIFEST in names or STATE in names) and (manifest := self._manifest(folder)):
            yield from self._in_stage(folder, manifest, "data", _below(folder, base))
        elif "dataset_dict.json" in names:
            splits = json.loads(self.system.cat_file(f"{folder}/dataset_dict.json"))["splits"]
            if (split := self.split or "train") not in splits:
                raise UserError(f"{folder} has no split '{split}'. Set --split to one of: {', '.join(splits)}.")
            yield from (file._replace(of_split=True) for file in self._in_folder(f"{folder}/{split}", base))
        elif "state.json" in names and "dataset_info.json" in names:
            # Cache files of `datasets` lie beside these, and would repeat the rows.
            for entry in json.loads(self.system.cat_file(f"{folder}/state.json"))["_data_files"]:
                path = f"{folder}/{entry['filename']}"
                yield _Found(path, _below(path, base), self._size(path))
        else:
            for path in (f"{folder}/{name}" for name in sorted(names) if not name.startswith((".", "__MACOSX"))):
                if is_output and self._is_own_output(path):
                    continue
                if self.system.isdir(path):
                    yield from self._in_folder(path, base)
                elif self._is_data(path):
                    yield _Found(path, _below(path, base), self._size(path))
                else:
                    self.passed_over.append(_below(path, base))

    def _is_own_output(self, path: str) -> bool:
        """Tell whether an earlier run of this very stage wrote `path`."""
        real = Path(os.path.realpath(path))
        if not (self.output and real.is_relative_to(self.output)):
            return False
        below = real.relative_to(self.output).parts
        return not below or below[0] in self.written

    def _manifest(self, folder: str) -> Manifest | None:
        """Return a finished stage's manifest, or None for a folder that is no stage."""
        path = f"{folder}/{MANIFEST}"
        manifest = parse_manifest(self.system.cat_file(path), path) if self.system.isfile(path) else None
        if manifest is None and self.system.isdir(f"{folder}/{STATE}"):
            raise unfinished(folder)
        return manifest

    def _in_stage(self, root: str, manifest: Manifest, below: str, prefix: str) -> Iterator[_Found]:
        kind, what = ("archives", "web archives") if self.archives else ("records", "text records")
        if manifest["kind"] != kind and not below.startswith("rejected"):
            raise UserError(f"{root} is the output of {manifest['script']}, which holds no {what}.")
        names = [name for name in manifest["files"] if f"{name}/".startswith(f"{below}/")]
        if not names:
            raise UserError(f"{root}/{below} holds no documents. Its {MANIFEST} says what was rejected, and why.")
        paths = {name: f"{root}/{name}" for name in names}
        sizes = {name: self._size(path) if self.system.isfile(path) else None for name, path in paths.items()}
        check_sizes(manifest, sizes, root)
        stage = {"fingerprint": manifest["fingerprint"], "part": below}
        for name, path in paths.items():
            yield _Found(path, posixpath.join(prefix, name), manifest["files"][name], stage)

    def _size(self, path: str) -> int:
        return os.path.getsize(path) if self.local else int(self.system.size(path))

    def _is_data(self, path: str) -> bool:
        kind = format_by_name(path)
        wanted = kind is not None and (kind == "warc", kind == "pdf") == (self.archives, self.pdfs)
        return wanted and not _NOT_DATA.fullmatch(posixpath.basename(path))


def _below(path: str, base: str) -> str:
    # Archives from old systems have names that are not UTF-8.
    return os.fsencode(path.removeprefix(base).lstrip("/")).decode(errors="backslashreplace")
