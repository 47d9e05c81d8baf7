"""Resolves the values of `--input` to files, in an order that depends on their names alone.

Of a folder that holds raw files and only stages made from them, the raw files are read. Any other mix is refused, as is
a stage beside the one that it was made from, since records would be read twice.
"""

import os
import posixpath
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from llm_foundry.shared.inputs import remote
from llm_foundry.shared.inputs.file_info import FileRef, inspect_files
from llm_foundry.shared.inputs.listing import FileLister, ListedFile, ListingCache
from llm_foundry.shared.inputs.options import InputOptions
from llm_foundry.shared.inputs.slices import Slice, parse_slice
from llm_foundry.shared.inputs.sources import InputFile
from llm_foundry.shared.inputs.stored_hashes import StoredHashes
from llm_foundry.shared.stages.decision import find_last_manifest, list_stored_jobs
from llm_foundry.shared.stages.integrity import check_hashes
from llm_foundry.shared.stages.manifest import Manifest, hash_sources
from llm_foundry.shared.stages.options import OutputOptions
from llm_foundry.shared.utils.errors import UserError
from llm_foundry.shared.utils.files import HASHED_WHOLE_BYTES, digest
from llm_foundry.shared.utils.logs import log
from llm_foundry.shared.utils.remote_fs import remote_errors

_ADVICE = {
    re.compile(r"(?i)\.pdf(\.\w+)?$"): "PDF files are read by data/formatting/convert.py --pdf.",
    re.compile(
        r"(?i)\.x?html?(\.\w+)?$"
    ): "HTML is read by data/cc/extract.py, from a WARC such as wget --warc-file writes.",
}


@dataclass(frozen=True)
class ResolvedInput:
    """The files that one value of `--input` stands for."""

    spec: str
    portion: Slice
    sources: list[InputFile]
    identities: list[dict[str, Any]]
    has_splits: bool
    passed_over: Sequence[str] = ()
    """The files below it that are not read. A hidden folder stands for all that is in it."""

    @classmethod
    def of(cls, spec: str, sources: list[InputFile]) -> "ResolvedInput":
        return cls(spec, Slice(), sources, [source.identity() for source in sources], has_splits=False)


class _Listing(NamedTuple):
    spec: str
    files: list[ListedFile]
    passed_over: list[str]
    is_folder: bool = False


def discover_inputs(options: InputOptions, out: OutputOptions | None = None) -> list[ResolvedInput]:
    """Find every input's files. The output is passed over where it lies inside an input folder."""
    output = out.output if out else None
    # With --download-only, local inputs need nothing, and may be outputs that are not made yet.
    specs = [spec for spec in options.input if "://" in spec or not options.download_only]
    known = ListingCache(output)
    listings = [_list(spec, options, known) for spec in specs]
    files = [file for listing in listings for file in listing.files]
    refs = [
        FileRef(each.path, each.name, each.size, each.listed, None if each.identity else options.encoding)
        for each in files
    ]
    has_large = any(each.size > HASHED_WHOLE_BYTES for each in files)
    jobs = list_stored_jobs(out) if out and has_large and not options.download_only else []
    sources = iter(inspect_files(refs, StoredHashes(jobs) if out or options.download_only else None))
    inputs = [_resolve(each, list(islice(sources, len(each.files))), options, output) for each in listings]
    if not options.download_only:
        _check_together(inputs, options)
    return inputs


def input_contents(inputs: Iterable[ResolvedInput]) -> dict[str, str]:
    """Return the inputs' entries of `StageJob.contents`."""
    sources = [source for found in inputs for source in found.sources]
    large = defaultdict(set)
    for source in sources:
        if source.content:
            large[source.content_key].add(source.content)
    return hash_sources(map(InputFile.identity, sources)) | {key: digest(sorted(large[key])) for key in large}


def list_skipped(inputs: Iterable[ResolvedInput]) -> list[str]:
    return [name for found in inputs for name in found.passed_over]


def _list(spec: str, options: InputOptions, known: ListingCache) -> _Listing:
    location, _ = parse_slice(spec)
    if "://" not in location:
        finder = FileLister(os.path.expanduser(location), options, known)
        return _Listing(spec, finder.find(), finder.passed_over, finder.is_folder)
    if not options.download_only and (copies := remote.find_download(location, options)):
        files = [ListedFile(at, name, os.path.getsize(at), stage, listed=listed) for at, name, stage, listed in copies]
        return _Listing(spec, files, [])
    with remote_errors(location):
        if (urls := remote.list_hub_files(location, options)) is None:
            finder = FileLister(location, options, known)
            return _Listing(spec, finder.find(), finder.passed_over, finder.is_folder)
        whole = replace(options, split=None)
        files = [file._replace(name=name) for url, name in urls for file in FileLister(url, whole, known).find()]
        return _Listing(spec, files, [])


def _resolve(listing: _Listing, sources: list[InputFile], options: InputOptions, output: Path | None) -> ResolvedInput:
    location, portion = parse_slice(listing.spec)
    pairs, passed_over = list(zip(listing.files, sources, strict=True)), listing.passed_over
    if listing.is_folder and _has_raw_files_for_its_stages(location, pairs, output):
        passed_over = passed_over + [file.name for file, _ in pairs if file.stage]
        pairs = [(file, source) for file, source in pairs if not file.stage]
    if shown := [name for name in passed_over if not posixpath.basename(name).startswith((".", "__MACOSX"))]:
        said = f"{location}: passed over {len(shown)} file(s) that are not its raw data: {', '.join(shown[:3])}"
        log.warning(" ".join([f"{said}.", *(it for ending, it in _ADVICE.items() if any(map(ending.search, shown)))]))
    sources = [source for _, source in pairs]
    _check_kinds(listing.spec, sources, options)
    _announce_guesses(sources)
    identities: list[dict[str, Any]] = []
    for file, source in pairs:
        if file.stage and not options.skip_damaged and (checksum := source.checksum()):
            check_hashes(file.stage.manifest, {file.name_in_stage: checksum}, file.stage.root)
        identity = (file.identity or source.identity()) | portion.identity()
        if not (file.identity and identity in identities[-1:]):
            identities.append(identity)
    if options.download_only:
        remote.download([(file.path, file.name, file.identity) for file, _ in pairs], location, options)
    has_splits = remote.is_hub_dataset(location) or any(file.of_split for file, _ in pairs)
    return ResolvedInput(location, portion, sources, identities, has_splits, passed_over)


def _announce_guesses(sources: list[InputFile]) -> None:
    guessed = defaultdict(list)
    for source in sources:
        if source.is_guessed:
            guessed[source.encoding].append(source.location)
    for encoding, (first, *others) in guessed.items():
        likewise = f", like {len(others):,} more file(s)" if others else ""
        log.warning(f"{first} is not UTF-8, and is read as {encoding}{likewise}. If that is wrong, give --encoding.")


def _has_raw_files_for_its_stages(folder: str, pairs: list[tuple[ListedFile, InputFile]], output: Path | None) -> bool:
    """Tell whether all stages in a folder were made from its raw files. Refuses a folder that is open to doubt."""
    stages = list(dict.fromkeys(file.stage for file, _ in pairs if file.stage))
    raw = [source for file, source in pairs if not file.stage]
    by_fingerprint = {key: stage for stage in stages for key in _fingerprints(stage.manifest)}
    if not raw:
        for stage in stages:
            for item in stage.manifest.get("inputs", ()):
                if item.get("part", "").startswith("data") and (parent := by_fingerprint.get(item["fingerprint"])):
                    raise UserError(
                        f"{folder} holds {stage.root} and also {parent.root}, from which that was made. Their "
                        "records would be read twice. Give --input the ones that you mean."
                    )
        return False
    manifests = {key: stage.manifest for key, stage in by_fingerprint.items()}
    if stages and output and (own := find_last_manifest(output)):
        manifests |= dict.fromkeys(_fingerprints(own), own)
    names = {key for source in raw for key in (source.hash, posixpath.basename(source.name))}
    for stage in stages:
        if not all(_raw_inputs_found(stage.manifest, manifests, names)):
            raise UserError(
                f"{folder} holds the stage {stage.root} and also files that it was not made from, such as "
                f"{raw[0].name}. Give --input the stages, the files or both, each by its own name."
            )
    return True


def _fingerprints(manifest: Manifest) -> list[str]:
    return [manifest["fingerprint"], *manifest.get("extends", ())]


def _raw_inputs_found(manifest: Manifest, manifests: dict[str, Manifest], names: set[str]) -> Iterator[bool]:
    """For each input that a stage goes back to, tell whether its hash or its name is among `names`."""
    yield bool(manifest.get("inputs"))
    for item in manifest.get("inputs", ()):
        if "fingerprint" not in item:
            yield item.get("hash") in names or posixpath.basename(item.get("name", "")) in names
        else:
            others = {key: each for key, each in manifests.items() if each is not manifest}
            parent = others.get(item["fingerprint"])
            yield from _raw_inputs_found(parent, others, names) if parent else [False]


def _check_kinds(spec: str, sources: list[InputFile], options: InputOptions) -> None:
    location, portion = parse_slice(spec)
    archives = options.expects == "archives"
    if not sources:
        kinds = "WARC or WET" if archives else "PDF" if options.pdf else "JSON, Parquet, Arrow, CSV or text"
        raise UserError(f"{location} holds no documents: it has no {kinds} file.")
    if wrong := [source.location for source in sources if (source.format == "warc") != archives]:
        problem = "is no .warc or .wet file" if archives else "is a web archive. Get its text with data/cc/extract.py"
        raise UserError(f"{wrong[0]} {problem}.")
    if wrong := [source.location for source in sources if (source.format == "pdf") != options.pdf]:
        problem = "is no .pdf file" if options.pdf else "is a PDF. Get its text with data/formatting/convert.py --pdf"
        raise UserError(f"{wrong[0]} {problem}.")
    if archives and not portion.whole:
        raise UserError(f"{spec}: archives are read whole. Give fewer files instead.")


def _check_together(inputs: list[ResolvedInput], options: InputOptions) -> None:
    if options.subset and not any(map(remote.is_hub_dataset, (found.spec for found in inputs))):
        raise UserError("--subset is for hf://datasets/OWNER/NAME. Otherwise, give the subset's folder as --input.")
    if options.split and not any(found.has_splits for found in inputs):
        raise UserError("--split is for Hub data sets and saved ones. Otherwise, give the split's files as --input.")
    seen: dict[str, list[Slice]] = {}
    for found in inputs:
        for source in found.sources:
            others = seen.setdefault(os.path.realpath(source.location), [])
            if any(map(found.portion.overlaps, others)):
                raise UserError(f"{source.location} is given twice in --input, which would double its records.")
            others.append(found.portion)
