"""The MinHash stage: sign, match, cluster, remove.

The signatures are datatrove's. Its later steps are not used, because they tie results to the number of
tasks and keep an arbitrary member of each cluster.
"""

from dataclasses import asdict, dataclass, replace
from itertools import accumulate
from typing import Any

from llm_foundry.data.filters.duplicates.clusters import (
    MEMBERS_FILE,
    MatchRange,
    key_ranges,
    members_between,
    write_clusters,
)
from llm_foundry.data.filters.duplicates.signatures import Checksum, MinhashSettings, SignUnit
from llm_foundry.data.filters.words import check_word_splitter
from llm_foundry.shared.errors import UserError
from llm_foundry.shared.executors.batch import Advance
from llm_foundry.shared.flags import InputOptions, OutputOptions, TaskOptions
from llm_foundry.shared.folder import Folder, Item
from llm_foundry.shared.inputs.units import Unit
from llm_foundry.shared.languages import language_code
from llm_foundry.shared.record_stage import UnitOutput, plan_records
from llm_foundry.shared.stage import run_stage
from llm_foundry.shared.tasks import run_units


def remove_duplicates(reading: InputOptions, out: OutputOptions, tasks: TaskOptions, settings: MinhashSettings) -> None:
    settings = replace(settings, language=language_code(settings.language))
    check_word_splitter(settings.language, reading.download_only)
    plan = plan_records("data/filters/minhash.py", asdict(settings), reading, out)
    whole_job = plan.job.fingerprint  # the key of work that depends on every unit

    def work(folder: Folder) -> dict[str, Any]:
        signed = run_units("signatures", plan.items, SignUnit(settings, reading), folder, tasks)
        *starts, documents = accumulate((result["read"]["documents"] for result in signed), initial=0)

        runs = [(name, start) for result, start in zip(signed, starts, strict=True) for name in result["runs"]]
        ranges = [Item(keys.name, whole_job, 100, keys) for keys in key_ranges(settings.buckets, documents)]
        matched = run_units("buckets", ranges, MatchRange(runs), folder, tasks, [name for name, _ in runs])
        pairs = [result["pairs"] for result in matched]
        (found,) = run_units("clusters", [Item("all", whole_job, 100, pairs)], write_clusters, folder, tasks, pairs)

        removals = [
            Item(unit.name, whole_job, unit.size, _SignedUnit(unit, start, result["read"]))
            for unit, start, result in zip(plan.units, starts, signed, strict=True)
        ]
        counts = run_units(
            "removal", removals, _RemoveFromUnit(reading, out.keep_rejected), folder, tasks, [MEMBERS_FILE]
        )
        return {"kind": "records", "clusters": found["clusters"]} | plan.entries(counts)

    if not reading.download_only:
        run_stage(plan.job, out, work)


@dataclass(frozen=True)
class _SignedUnit:
    unit: Unit
    first_document: int
    as_signed: dict[str, Any]


@dataclass(frozen=True)
class _RemoveFromUnit:
    reading: InputOptions
    keep_rejected: str

    def __call__(self, signed: _SignedUnit, folder: Folder, advance: Advance) -> dict[str, Any]:
        start, checksum = signed.first_document, Checksum()
        members = iter(members_between(folder.root, start, start + signed.as_signed["documents"]))
        member = next(members, None)
        with UnitOutput(folder, signed.unit.name, self.keep_rejected) as output:
            records = checksum.over(output.records(signed.unit, self.reading, advance))
            for number, record in enumerate(records, start):
                first, size = number, 1
                if member is not None and member["document"] == number:
                    first, size = int(member["first"]), int(member["size"])
                    member = next(members, None)
                record.metadata |= {"minhash_cluster_id": first, "minhash_cluster_size": size}
                if first == number:
                    output.write(record)
                else:
                    output.reject(record, "duplicate")
            if checksum.result() != signed.as_signed:
                raise UserError(
                    f"{signed.unit.parts[0].source.location} has changed since its signatures were computed, "
                    "so the wrong documents would be removed. Start again in another --output."
                )
        return output.counts()
