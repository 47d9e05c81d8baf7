"""The MinHash stage: sign, match, cluster, remove.

The signatures are datatrove's, of the text with its spellings folded. Its later steps are not used, because they tie
results to the number of tasks and keep an arbitrary member of each cluster.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate
from pathlib import Path
from typing import Any

from llm_foundry.data.filters.duplicates import outputs
from llm_foundry.data.filters.duplicates.clusters import (
    ID_KEY,
    MEMBERS_FILE,
    SIZE_KEY,
    ClusterTable,
    MatchBucket,
    write_clusters,
)
from llm_foundry.data.filters.duplicates.copies import refuse_uncounted_copies
from llm_foundry.data.filters.duplicates.join import find_inputs, plan_join
from llm_foundry.data.filters.duplicates.outputs import MinhashOutput
from llm_foundry.data.filters.duplicates.revision import revise
from llm_foundry.data.filters.duplicates.signatures import (
    BatchHasher,
    ComputeSignatures,
    MinhashSettings,
    RecordChecksum,
)
from llm_foundry.data.filters.duplicates.sources import (
    NO_LABEL,
    REMOVED,
    WRITTEN,
    OutputBySource,
    SourceLabel,
    SourceNames,
    name_inputs,
)
from llm_foundry.data.filters.duplicates.swapping import undo_revision
from llm_foundry.shared.executors.batch import Advance
from llm_foundry.shared.executors.pool import BatchMapper
from llm_foundry.shared.executors.run import run_units
from llm_foundry.shared.flags import InputOptions, OutputOptions, TaskOptions
from llm_foundry.shared.inputs.discovery import discover_inputs
from llm_foundry.shared.inputs.records import Record
from llm_foundry.shared.inputs.units import Unit
from llm_foundry.shared.record_stage import RecordPlan, UnitOutput, plan_records
from llm_foundry.shared.stages.fingerprint import settings_of
from llm_foundry.shared.stages.output_dir import OutputDir, WorkItem
from llm_foundry.shared.stages.runner import run_stage
from llm_foundry.shared.utils.errors import UserError
from llm_foundry.shared.utils.languages import parse_language
from llm_foundry.shared.utils.logs import log


def remove_duplicates(
    reading: InputOptions,
    out: OutputOptions,
    tasks: TaskOptions,
    settings: MinhashSettings,
    against: Sequence[Path] = (),
    reuse: Sequence[Path] = (),
    names: Sequence[str] | None = None,
) -> None:
    settings = replace(settings, language=parse_language(settings.language))
    if reading.download_only:
        discover_inputs(reading)
        return
    undo_revision(out)
    others = outputs.ReferenceOutputs.open(against, settings, [settings.language])
    reused = [MinhashOutput.open(root, settings) for root in reuse]
    inputs = find_inputs(reading, out, settings)
    for spec in reading.input:
        refuse_uncounted_copies(spec)
    recorded = settings_of(settings) | others.settings() | outputs.get_spelling_settings(out)
    reads = [str(root) for root in (*against, *reuse)]
    contents = outputs.hash_outputs([*others.outputs, *(output for _, output in inputs if output)])
    named = name_inputs([found for found, _ in inputs], names)
    plan = plan_records(out.script, recorded, reading, out, reads, named, contents)
    before = others.with_own(plan, out.output, settings)
    plan, joined_outputs, joined = plan_join(plan, inputs, before)
    has_old_rules = "spellings" not in recorded
    sources = SourceNames.of(plan, named, can_infer=not has_old_rules)

    def work(folder: OutputDir) -> dict[str, Any]:
        outputs.refuse_overlaps([*before, *joined_outputs])
        outputs.check_signatures([*before, *joined_outputs, *reused], plan, folder, tasks)

        sign = ComputeSignatures(settings, reading, outputs.choose_spellings(plan, [*before, *joined_outputs]))
        known = sign.find_reusable(plan.units, (unit for output in reused for unit in output.units))
        if reuse:
            log.info(f"Reusing the signatures of {len(known):,} of {len(plan.units):,} units")
        unsigned = [item for item in plan.items if item.name not in known and item.name not in joined]
        mapper, signing = BatchMapper.plan(BatchHasher(settings, sign.spellings), unsigned, tasks)
        sign = replace(sign, known=known | joined, mapper=mapper)
        signed = run_units("signatures", plan.items, sign, folder, signing)

        clustering = ClusterFinder(plan, before, signed, settings, [settings.language])
        removals, entries = clustering.find(folder, tasks)
        first_ids = {name: unit.first_id for name, unit in joined.items()}
        each = _RemoveFromUnit(reading, out.keep_rejected, first_ids, sources)
        counts = run_units("removal", removals, each, folder, tasks, [MEMBERS_FILE])
        if has_old_rules:  # what it has removed so far is not known by source
            counts = [{key: value for key, value in unit.items() if key not in (WRITTEN, REMOVED)} for unit in counts]
        counts += sources.count_earlier(plan) + clustering.revise_earlier(folder, tasks, sources.of_earlier)
        return {"kind": "records"} | plan.entries(counts) | entries | sources.entries()

    run_stage(plan.job, out, work)


@dataclass(frozen=True)
class DedupUnit:
    """A unit to remove duplicates from, with its first document's number and the checksum of what was signed."""

    unit: Unit
    first_document: int
    checksum: dict[str, Any]

    def filter_unique(self, records: Iterable[Record], output: UnitOutput) -> Iterator[Record]:
        """Yield the first of each cluster, and reject the others. All learn their cluster."""
        start, checksum = self.first_document, RecordChecksum()
        members = iter(ClusterTable(output.folder.root).members(start, start + self.checksum["documents"]))
        member = next(members, None)
        for number, record in enumerate(checksum.track(records), start):
            first, size = number, 1
            if member is not None and member["document"] == number:
                first, size = int(member["first"]), int(member["size"])
                member = next(members, None)
            record.annotate({ID_KEY: first, SIZE_KEY: size})
            if first == number:
                yield record
            else:
                output.reject(record, "duplicate")
        if checksum.result() != self.checksum:
            raise UserError(
                f"{self.unit.parts[0].source.location} has changed since its signatures were computed, "
                "so the wrong documents would be removed. Start again in another --output, without --reuse."
            )

    def filter_joined(self, records: Iterable[Record], first_id: int, output: UnitOutput) -> Iterator[Record]:
        """The same for the records that a joined output kept. Their cluster ids tell which documents they are."""
        clusters = ClusterTable(output.folder.root)
        for record in records:
            number = record.metadata[ID_KEY] - first_id + self.first_document
            record.metadata[ID_KEY], record.metadata[SIZE_KEY] = clusters.get_cluster(number)
            if record.metadata[ID_KEY] == number:
                yield record
            else:
                output.reject(record, "duplicate")


@dataclass(frozen=True)
class ClusterFinder:
    """The steps that span all units. Documents are numbered through the outputs `before`, and then the job's units."""

    plan: RecordPlan
    before: Sequence[MinhashOutput]
    signed: Sequence[dict[str, Any]]
    settings: MinhashSettings
    languages: Sequence[str]

    @property
    def _first_id(self) -> int:
        return sum(output.documents for output in (self.before[:-1] if self.plan.earlier else self.before))

    def find(self, folder: OutputDir, tasks: TaskOptions) -> tuple[list[WorkItem[DedupUnit]], dict[str, Any]]:
        """Match and cluster. Returns the units to remove from, and the manifest's entries."""
        plan, signed = self.plan, self.signed
        whole_job = plan.job.fingerprint  # the key of work that depends on every unit
        stored = [unit for output in self.before for unit in output.units]
        everything: list[tuple[Sequence[str | Path], int]] = [(unit.runs, unit.read["documents"]) for unit in stored]
        everything += [(result["runs"], result["read"]["documents"]) for result in signed]
        *starts, documents = accumulate((count for _, count in everything), initial=0)

        runs = [(name, start) for (names, _), start in zip(everything, starts, strict=True) for name in names]
        buckets = [WorkItem(f"{bucket:03d}", whole_job, 100, bucket) for bucket in range(self.settings.buckets)]
        own = [name for result in signed for name in result["runs"]]
        matched = run_units("buckets", buckets, MatchBucket(runs, documents), folder, tasks, own)
        pairs = [name for result in matched for name in result["pairs"]]
        copies = [unit.copies for unit in stored] + [result.get("copies") for result in signed]
        copy_files = [(file, start) for file, start in zip(copies, starts, strict=True) if file]
        cluster = partial(write_clusters, copy_files=copy_files)
        reads = pairs + [result["copies"] for result in signed if "copies" in result]
        (found,) = run_units("clusters", [WorkItem("all", whole_job, 100, pairs)], cluster, folder, tasks, reads)

        removals = [
            WorkItem(unit.name, whole_job, unit.size, DedupUnit(unit, start, result["read"]))
            for unit, start, result in zip(plan.units, starts[len(stored) :], signed, strict=True)
        ]
        units = [*(plan.earlier["signatures"]["units"] if plan.earlier else []), *signed]
        entry = outputs.describe_signatures(self.settings, self.languages, self._first_id, units)
        return removals, {"clusters": found["clusters"], "signatures": entry}

    def revise_earlier(
        self, folder: OutputDir, tasks: TaskOptions, label: SourceLabel = NO_LABEL
    ) -> list[dict[str, Any]]:
        """Update the records that the job adds to, as its last step. Returns what to add to the counts."""
        if not self.plan.earlier:
            return []
        documents = sum(output.documents for output in self.before)
        documents += sum(result["read"]["documents"] for result in self.signed)
        return revise(self.before[-1], self._first_id, documents, label, self.plan.job.fingerprint, folder, tasks)


@dataclass(frozen=True)
class _RemoveFromUnit:
    reading: InputOptions
    keep_rejected: str
    first_ids: dict[str, int | None]
    """Of the units of joined outputs, by name."""
    sources: SourceNames

    def __call__(self, signed: DedupUnit, folder: OutputDir, advance: Advance) -> dict[str, Any]:
        with OutputBySource(folder, signed.unit.name, self.keep_rejected) as output:
            records = map(
                self.sources.labels[signed.unit.name].apply, output.records(signed.unit, self.reading, advance)
            )
            if (first_id := self.first_ids.get(signed.unit.name)) is not None:
                kept = signed.filter_joined(records, first_id, output)
            else:
                kept = signed.filter_unique(records, output)
            for record in kept:
                output.write(record)
        return output.counts()
