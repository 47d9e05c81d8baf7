"""Which outputs of a project have the listed documents. Where none of their files can tell, it says so.

- Records and `rejected/` folders are read, and known by URL, id, exact text or, in the stage that made them, MinHash
  cluster. Ids count only in stages that share an origin with --input. Records that a parser, blocks or a model wrote
  descend if none is found, since they may be rewritten.
- A token store is searched by its texts' hashes, or in the first release by position. Splits, packed rows and subsets
  are searched by their entries. Materialized and exported rows have what their input has, if they took all of it.
- For a model of train.py, the order of rows is replayed. After a rewind, a branch or a new seed it descends, as do the
  first release's, other models, tokenizers, classifiers and the page of corpus_stats.py.
"""

import json
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from llm_foundry.shared.inputs.discovery import discover_inputs
from llm_foundry.shared.inputs.options import InputOptions
from llm_foundry.shared.scheduler.environment import count_cpus
from llm_foundry.shared.stages.manifest import MANIFEST, Manifest, find_manifest, parse_manifest
from llm_foundry.shared.tokens.dataset import TokenDataset, open_dataset
from llm_foundry.shared.utils.errors import UserError, first_line
from llm_foundry.shared.utils.formatting import format_list, format_table, strip_controls
from llm_foundry.shared.utils.logs import log
from llm_foundry.tools.reporting.lineage import A_MODEL, A_STAGE, Lineage
from llm_foundry.tools.reporting.stages import DEPTH, StageInfo, find_stages
from llm_foundry.tools.takedowns.lists import TakedownList
from llm_foundry.tools.takedowns.searching import (
    Places,
    RecordSearch,
    list_names,
    search_drawn_rows,
    search_rows,
    search_store,
)

HAS, DESCENDS, UNKNOWN, FREE = "has them", "descends", "cannot tell", "has none"
_KEEP_DOCUMENTS = ("data/filters/", "data/tokenization/", "data/formatting/stratify.py", "tools/takedown.py")
_PASS_NO_TEXT_ON = ("tokenizer", "classifier", "thresholds")
_HOLD_NO_TEXT = ("scores", "counts", "report", "summary")


@dataclass(frozen=True)
class Finding:
    """An output's verdict, how that is known, and the ids of the listed documents that it surely has."""

    name: str
    verdict: str
    basis: str
    documents: set[str] = field(default_factory=set)


class ProjectTrace:
    """Searches a project's outputs, each after those that it was made from."""

    def __init__(self, root: Path, reading: InputOptions, listed: TakedownList, workers: int) -> None:
        self._root, self._reading, self._search = root, reading, RecordSearch(listed, workers)
        self._stages = [
            each for each in Lineage(find_stages(root, root / MANIFEST)).stages if each.kind not in _HOLD_NO_TEXT
        ]
        self._findings: dict[StageInfo, list[Finding]] = {}
        self._rejected: dict[StageInfo, list[Finding]] = {}
        self._by_fingerprint: dict[str, Finding] = {}
        self._shards: dict[Path, list[Places]] = {}
        self._rows: dict[str, tuple[TokenDataset, Places]] = {}
        self._unsure: set[Path] = set()  # stores that may have more of the documents than were found

    def run(self) -> list[Finding]:
        self._search.search(self._reading, with_ids=True)
        related = self._find_related()
        # Records first, since token stores know their documents by the hashes of texts, wherever those were found.
        own: dict[tuple[StageInfo, str], Finding | None] = {}
        for stage in self._stages:
            self._search.clusters.clear()
            own |= self._search_stage(stage, related)
            if "signatures" in stage.manifest and self._search.clusters:
                known = len(self._search.by_text)
                own |= self._search_stage(stage, related, frozenset(self._search.clusters))
                for earlier in stage.data_chain()[:-1] if len(self._search.by_text) > known else ():
                    own |= self._search_stage(earlier, related)  # which has the near copies too
        for stage in self._stages:
            if (rejected := own[stage, "rejected"]) and rejected.verdict != FREE:
                self._rejected[stage] = [rejected]
            try:
                self._findings[stage] = list(self._trace(stage, own[stage, "data"]))
            except UserError as error:
                self._findings[stage] = [Finding(stage.name, UNKNOWN, first_line(error))]
        findings = []
        for stage in self._stages:
            findings += self._findings[stage] + self._rejected.get(stage, [])
        return findings + list(self._trace_exports())

    def _find_related(self) -> set[StageInfo]:
        """Return the stages whose ids are the input's, or all if the project does not know the input."""
        given = [identity for found in discover_inputs(self._reading) for identity in found.identities]
        keys = {identity.get("fingerprint") or identity["hash"] for identity in given}

        def knows_input(stage: StageInfo) -> bool:
            read = {each.get("fingerprint") or each.get("hash") for each in stage.manifest.get("inputs", ())}
            return bool(keys & {stage.manifest.get("fingerprint"), *read})

        origins = {origin for stage in filter(knows_input, self._stages) for origin in stage.data_chain()}
        return {stage for stage in self._stages if not origins or origins.intersection(stage.data_chain())}

    def _search_stage(
        self, stage: StageInfo, related: set[StageInfo], clusters: frozenset[int] = frozenset()
    ) -> dict[tuple[StageInfo, str], Finding | None]:
        parts = ("rejected", "data")  # in this order, since it may have kept another page with a listed one's text
        return {(stage, part): self._search_files(stage, part, stage in related, clusters) for part in parts}

    def _search_files(self, stage: StageInfo, part: str, with_ids: bool, clusters: frozenset[int]) -> Finding | None:
        """Read the records in a stage's data/ or rejected/, if it has any."""
        name = stage.name if part == "data" else f"{stage.name}/{part}"
        if not any(file.startswith(f"{part}/") for file in stage.manifest.get("files", ())):
            return Finding(name, FREE, "it is empty") if stage.kind == "records" else None
        if part == "data" and stage.kind != "records":
            return None
        log.info(f"Reading {name}")
        try:
            reading = InputOptions([str(stage.folder / part)], max_malformed=1, expects="any")
            found = self._search.search(reading, with_ids, clusters)
        except UserError as error:
            return Finding(name, UNKNOWN, first_line(error))
        copies = len(found & self._search.copies)
        basis = "its records were read" + f"; unlisted copies or near copies: {copies:,}" * bool(copies)
        return Finding(name, HAS if found else FREE, basis, found)

    def _trace(self, stage: StageInfo, own: Finding | None) -> Iterator[Finding]:
        if not stage.manifest:
            if stage.state != "waiting":
                yield Finding(stage.name, UNKNOWN, f"it is {stage.state}, and was not searched")
        elif stage.kind == "split":
            for half in ("train", "validation"):
                finding = self._trace_index(f"{stage.name}/{half}", stage.folder / half) or self._descend(stage)
                yield self._note(
                    find_manifest(stage.folder / half) or {}, replace(finding, name=f"{stage.name}/{half}")
                )
        else:
            yield self._note(stage.manifest, self._trace_stage(stage, own))

    def _note(self, manifest: Manifest, finding: Finding) -> Finding:
        self._by_fingerprint[manifest.get("fingerprint", "")] = finding
        return finding

    def _trace_stage(self, stage: StageInfo, own: Finding | None) -> Finding:
        descent = self._descend(stage)
        if own:  # a script that writes new texts from old ones may leave no id, URL or text to know them by
            keeps = stage.script.startswith(_KEEP_DOCUMENTS) and "run_blocks" not in stage.script
            inherited = any(each.verdict == DESCENDS for each in self._list_inputs(stage))
            may_have = descent.verdict == DESCENDS or (descent.verdict == UNKNOWN and A_STAGE in stage.outside)
            return descent if own.verdict == FREE and may_have and (inherited or not keeps) else own
        if stage.kind == "archives":
            return Finding(stage.name, UNKNOWN, "web archives are not searched")
        if stage.kind == "tokens":
            return self._trace_store(stage, descent)
        if stage.kind == "packed" and stage.manifest["stores"]:
            return self._trace_index(stage.name, stage.folder) or descent
        if stage.kind in ("packed", "megatron"):
            return self._trace_copy(stage.name, stage.manifest) or descent
        return (self._trace_training(stage) if stage.kind == "model" else None) or descent

    def _list_inputs(self, stage: StageInfo) -> list[Finding]:
        """Return the findings of what a stage learnt or copied from. Validation data is not among that."""
        sources = [source for stretch in stage.manifest.get("stretches", ()) for source in stretch["data"]]
        items = [*(source.get("input", source) for source in sources), *stage.manifest.get("inputs", ())]
        keys, found = {item.get("fingerprint", "") for item in items}, []
        of_rejected = {item.get("fingerprint") for item in items if item.get("part") == "rejected"}
        for parent in stage.parents:
            if of_rejected & {parent.manifest["fingerprint"], *parent.manifest.get("extends", ())}:
                found += self._rejected.get(parent, [])
            if parent.kind == "split":
                halves = [self._by_fingerprint.get(key) for key in keys]
                found += [each for each in self._findings[parent] if each in halves or each.verdict == UNKNOWN]
            elif parent.kind not in _PASS_NO_TEXT_ON:
                is_read = keys & {parent.manifest["fingerprint"], *parent.manifest.get("extends", ())}
                found += self._findings.get(parent, []) if is_read or parent.kind == "model" else []
        return found

    def _descend(self, stage: StageInfo) -> Finding:
        """Judge a stage by its inputs alone."""
        inputs = self._list_inputs(stage)
        names = [each.name for each in inputs if each.verdict in (HAS, DESCENDS)]
        files = self._search.get_sources(stage.manifest)
        raw = [item for item in stage.manifest.get("inputs", ()) if "size" in item]
        searched = [self._search.files.get((item["size"], item.get("hash", ""))) for item in raw]
        if names or any(file and file.places for file in searched):
            return Finding(stage.name, DESCENDS, f"made from {format_list(names) or '--input'}")
        unread = [item.get("name", "a file") for item, file in zip(raw, searched, strict=True) if not file]
        unread += [A_STAGE] * (A_STAGE in stage.outside and not files)
        unread += ["a checkpoint or a model outside the project"] * _has_unknown_weights(stage)
        if unread := unread + [each.name for each in inputs if each.verdict == UNKNOWN]:
            return Finding(stage.name, UNKNOWN, f"not searched, among its inputs: {format_list(unread)}")
        return Finding(stage.name, FREE, "none of its inputs has them")

    def _trace_store(self, stage: StageInfo, descent: Finding) -> Finding:
        store = open_dataset(str(stage.folder))
        if (shards := search_store(store, self._search)) is None:
            return replace(descent, basis=f"{descent.basis}; it keeps no hashes of its texts")
        found = {name for places in shards for name in list_names(places)}
        # The texts' hashes are all known only if each input was searched, and none may hold a rewritten text.
        inputs = self._list_inputs(stage)
        is_read = self._search.get_sources(stage.manifest) or (inputs and not stage.manifest.get("sources"))
        is_sure = (is_read and all(each.verdict in (HAS, FREE) for each in inputs)) or descent.verdict == FREE
        if not (found or is_sure):
            return descent
        self._shards[store.stores[0].folder] = shards
        self._rows[store.key] = store, search_rows(store, shards)
        self._unsure |= set() if is_sure else {store.stores[0].folder}
        return Finding(stage.name, HAS if found else FREE, "its documents were compared", found)

    def _trace_index(self, name: str, folder: Path) -> Finding | None:
        dataset = open_dataset(str(folder))
        if any(store.folder not in self._shards for store in dataset.stores):
            return None
        shards = [places for store in dataset.stores for places in self._shards[store.folder][: len(store.shards)]]
        found = list_names(rows := search_rows(dataset, shards))
        if not found and any(store.folder in self._unsure for store in dataset.stores):
            return None
        self._rows[dataset.key] = dataset, rows
        return Finding(name, HAS if found else FREE, f"in {len(rows):,} of {len(dataset):,} rows", found)

    def _trace_copy(self, name: str, manifest: Manifest) -> Finding | None:
        """Judge a stage that copied tokens. If it took all of its inputs, it has what they have."""
        inputs = [self._by_fingerprint.get(item["fingerprint"]) for item in manifest["inputs"]]
        found = {document for each in inputs if each for document in each.documents}
        is_whole = not manifest["counts"]["rejected"] and not any("portion" in item for item in manifest["inputs"])
        return Finding(name, HAS, "it copies all of its input", found) if found and is_whole else None

    def _trace_training(self, stage: StageInfo) -> Finding | None:
        """Replay the order of a pretraining run's rows, where its manifest fixes that."""
        stretches, settings = stage.manifest.get("stretches", ()), stage.settings
        sources: list[dict[str, Any]] = [source for stretch in stretches for source in stretch["data"]]
        if stage.script != "distributed/train.py" or not sources or settings["rewinds"] or settings["branched_from"]:
            return None
        if len(seeds := {stretch["training"]["seed"] for stretch in stretches}) > 1:
            return None
        found: set[str] = set()
        is_sure = not _has_unknown_weights(stage) and all(
            each.verdict == FREE
            for parent in stage.parents
            if parent.kind == "model"
            for each in self._findings[parent]
        )
        for key in {source["key"] for source in sources}:
            own = [source for source in sources if source["key"] == key]
            dataset, places = self._rows.get(key, (None, {}))
            if dataset is None or any(source.get("contents") != dataset.contents() for source in own):
                is_sure = False
                continue
            found |= search_drawn_rows(dataset, places, sum(source["rows"] for source in own), min(seeds))
            is_sure &= not any(store.folder in self._unsure for store in dataset.stores)
        if found:
            return Finding(stage.name, HAS, "it was trained on their rows", found)
        return Finding(stage.name, FREE, "it was trained on none of their rows") if is_sure else None

    def _trace_exports(self) -> Iterator[Finding]:
        """Judge the files of export.py, whose manifests lie hidden beside them."""
        paths = (path for depth in range(DEPTH) for path in self._root.glob(f"{'*/' * depth}.*.{MANIFEST}"))
        for path in sorted(paths):
            manifest = parse_manifest(path.read_bytes(), str(path))
            file = path.with_name(path.name[1:].removesuffix(f".{MANIFEST}"))
            if manifest and manifest["script"] == "data/tokenization/export.py" and file.exists():
                stage = StageInfo(file.relative_to(self._root).as_posix(), file, manifest)
                inputs = [self._by_fingerprint.get(item["fingerprint"]) for item in manifest["inputs"]]
                verdicts = {each.verdict if each else UNKNOWN for each in inputs}
                verdict = DESCENDS if verdicts & {HAS, DESCENDS} else UNKNOWN if UNKNOWN in verdicts else FREE
                names = format_list([each.name if each else A_STAGE for each in inputs])
                yield self._trace_copy(stage.name, manifest) or Finding(stage.name, verdict, f"made from {names}")


def _has_unknown_weights(stage: StageInfo) -> bool:
    """Tell whether it began with weights that may be the project's, such as those of a model that was deleted."""
    return stage.kind == "model" and A_MODEL in stage.outside and not stage.manifest.get("base_models")


def print_findings(root: Path, reading: InputOptions, listed: TakedownList, workers: int | None, as_json: bool) -> None:
    findings = ProjectTrace(root, reading, listed, workers or count_cpus()).run()
    findings.sort(key=lambda each: (HAS, DESCENDS, UNKNOWN, FREE).index(each.verdict))
    lines = (json.dumps(asdict(each) | {"documents": sorted(each.documents)}) for each in findings)
    print("\n".join(lines) if as_json else _format_findings(findings))


def _format_findings(findings: list[Finding]) -> str:
    rows = [
        [strip_controls(it.name), it.verdict, len(it.documents) or None, strip_controls(it.basis)] for it in findings
    ]
    notes = [f"'{DESCENDS}': an input has them, and the output's own files cannot tell if they reached it."]
    shown = notes * any(each.verdict == DESCENDS for each in findings)
    return "\n".join([format_table([["output", "verdict", "documents", "how it is known"], *rows]), *shown])
