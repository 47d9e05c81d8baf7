"""The MinHash stage: sign, match, cluster, remove.

The signatures are datatrove's. Its later steps are not used, because they tie results to the number of
tasks and keep an arbitrary member of each cluster.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from itertools import accumulate
from pathlib import Path
from typing import Any

from llm_foundry.data.filters.duplicates.clusters import (
    MEMBERS_FILE,
    MatchRange,
    key_ranges,
    members_between,
    write_clusters,
)
from llm_foundry.data.filters.duplicates.signatures import (
    Checksum,
    MinhashSettings,
    SignUnit,
    Stored,
    listing,
    stored_signatures,
)
from llm_foundry.data.filters.wording.splitters import check_word_splitter
from llm_foundry.shared.errors import UserError
from llm_foundry.shared.executors.batch import Advance
from llm_foundry.shared.flags import InputOptions, OutputOptions, TaskOptions
from llm_foundry.shared.folder import Folder, Item
from llm_foundry.shared.inputs.records import Record
from llm_foundry.shared.inputs.units import Unit
from llm_foundry.shared.languages import language_code
from llm_foundry.shared.logs import log
from llm_foundry.shared.manifest import find_manifest
from llm_foundry.shared.record_stage import Plan, UnitOutput, plan_records
from llm_foundry.shared.stage import run_stage
from llm_foundry.shared.tasks import run_units


def remove_duplicates(
    reading: InputOptions,
    out: OutputOptions,
    tasks: TaskOptions,
    settings: MinhashSettings,
    against: Sequence[Path] = (),
    reuse: Sequence[Path] = (),
) -> None:
    settings = replace(settings, language=language_code(settings.language))
    check_word_splitter(settings.language, reading.download_only)
    if reading.download_only:
        against = reuse = ()
    earlier = Earlier.of(against, settings, [settings.language])
    known = {unit.content: unit for root in reuse for unit in stored_signatures(root, settings)}
    others = [str(root) for root in (*against, *reuse)]
    plan = plan_records("data/filters/minhash.py", asdict(settings) | earlier.settings(), reading, out, others)

    def work(folder: Folder) -> dict[str, Any]:
        sign = SignUnit(settings, reading)
        useful = {content: known[content] for content in map(sign.content, plan.units) if content in known}
        if reuse:
            log.info(f"Reusing the signatures of {len(useful):,} of {len(plan.units):,} units")
        signed = run_units("signatures", plan.items, replace(sign, known=useful), folder, tasks)
        removals, entries = find_clusters(plan, signed, settings, [settings.language], earlier, folder, tasks)
        each = _RemoveFromUnit(reading, out.keep_rejected)
        counts = run_units("removal", removals, each, folder, tasks, [MEMBERS_FILE])
        return {"kind": "records"} | plan.entries(counts) | entries

    if not reading.download_only:
        run_stage(plan.job, out, work)


@dataclass(frozen=True)
class Earlier:
    """Other outputs, whose documents count as coming before all of ours."""

    fingerprints: list[str]
    units: list[Stored]

    @classmethod
    def of(cls, roots: Sequence[Path], settings: MinhashSettings, languages: Sequence[str]) -> "Earlier":
        units = [unit for root in roots for unit in stored_signatures(root, settings)]
        manifests = [find_manifest(root) or {} for root in roots]
        for root, manifest in zip(roots, manifests, strict=True):
            if (theirs := manifest["signatures"].get("languages")) and set(theirs).isdisjoint(languages):
                raise UserError(
                    f"The signatures in {root} (--against) are for {', '.join(theirs)}, "
                    f"and cannot match a document in {', '.join(languages)}."
                )
        return cls([manifest["fingerprint"] for manifest in manifests], units)

    def settings(self) -> dict[str, Any]:
        return {"against": self.fingerprints} if self.fingerprints else {}


@dataclass(frozen=True)
class SignedUnit:
    unit: Unit
    first_document: int
    as_signed: dict[str, Any]

    def unique(self, records: Iterable[Record], output: UnitOutput) -> Iterator[Record]:
        """Yield the first of each cluster, and reject the others. All learn their cluster."""
        start, checksum = self.first_document, Checksum()
        members = iter(members_between(output.folder.root, start, start + self.as_signed["documents"]))
        member = next(members, None)
        for number, record in enumerate(checksum.over(records), start):
            first, size = number, 1
            if member is not None and member["document"] == number:
                first, size = int(member["first"]), int(member["size"])
                member = next(members, None)
            record.metadata |= {"minhash_cluster_id": first, "minhash_cluster_size": size}
            if first == number:
                yield record
            else:
                output.reject(record, "duplicate")
        if checksum.result() != self.as_signed:
            raise UserError(
                f"{self.unit.parts[0].source.location} has changed since its signatures were computed, "
                "so the wrong documents would be removed. Start again in another --output."
            )


def find_clusters(
    plan: Plan,
    signed: Sequence[dict[str, Any]],
    settings: MinhashSettings,
    languages: Sequence[str],
    others: Earlier,
    folder: Folder,
    tasks: TaskOptions,
) -> tuple[list[Item[SignedUnit]], dict[str, Any]]:
    """Match and cluster. Returns the units to remove from, and the manifest's entries."""
    whole_job = plan.job.fingerprint  # the key of work that depends on every unit
    before = others.units + (stored_signatures(folder.root, settings, plan.earlier) if plan.earlier else [])
    everything: list[tuple[Sequence[str | Path], int]] = [(unit.runs, unit.read["documents"]) for unit in before]
    everything += [(result["runs"], result["read"]["documents"]) for result in signed]
    *starts, documents = accumulate((count for _, count in everything), initial=0)

    runs = [(name, start) for (names, _), start in zip(everything, starts, strict=True) for name in names]
    ranges = [Item(keys.name, whole_job, 100, keys) for keys in key_ranges(settings.buckets, documents)]
    own = [name for result in signed for name in result["runs"]]
    pairs = [result["pairs"] for result in run_units("buckets", ranges, MatchRange(runs), folder, tasks, own)]
    (found,) = run_units("clusters", [Item("all", whole_job, 100, pairs)], write_clusters, folder, tasks, pairs)

    removals = [
        Item(unit.name, whole_job, unit.size, SignedUnit(unit, start, result["read"]))
        for unit, start, result in zip(plan.units, starts[len(before) :], signed, strict=True)
    ]
    return removals, {"clusters": found["clusters"], "signatures": listing(settings, languages, plan.earlier, signed)}


@dataclass(frozen=True)
class _RemoveFromUnit:
    reading: InputOptions
    keep_rejected: str

    def __call__(self, signed: SignedUnit, folder: Folder, advance: Advance) -> dict[str, Any]:
        with UnitOutput(folder, signed.unit.name, self.keep_rejected) as output:
            for record in signed.unique(output.records(signed.unit, self.reading, advance), output):
                output.write(record)
        return output.counts()
