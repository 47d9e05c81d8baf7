"""The number of documents that a record stands for, which exact.py writes and MinHash adds up.

After --by text, MinHash's sizes are what it would give alone, so a text too short for a signature has size 1. After
--by url, every capture of a page counts. A `minhash_cluster_size` that a record came with is not added.
"""

from pathlib import Path

from llm_foundry.shared.inputs.records import Record, to_number
from llm_foundry.shared.stages.manifest import find_manifest
from llm_foundry.shared.utils.errors import UserError

COPIES_KEY = "exact_cluster_size"  # in a record's metadata
UNJOINED_KEY = "exact_unjoined"  # likewise, after exact.py --against. It outlasts the stages that follow.
_ADVICE = "Cluster sizes would be too low, so join the outputs first: exact.py --input OLD NEW --output ALL."
_MOST_COPIES = 1 << 40  # so that sums fit 64 bits


def count_copies(record: Record) -> int:
    if (value := record.metadata.get(COPIES_KEY)) in (None, ""):
        return 1
    if not ((number := to_number(value)) and number.is_integer() and 1 <= number <= _MOST_COPIES):
        raise UserError(f"Record {record.id} has {COPIES_KEY} {value!r}. Make it a count of 1 or more, or remove it.")
    return int(number)


def refuse_uncounted_copies(spec: str) -> None:
    path = Path(spec).expanduser()
    manifest = find_manifest(path.parent if path.name == "data" else path)
    if manifest and "hashes" in manifest and "against" in manifest["settings"]:
        raise UserError(
            f"{spec} was made --against other outputs, and no record counts what it lost to them. {_ADVICE}"
        )


def count_all_copies(record: Record) -> int:
    """Return its count, unless that of its corpus lacks the copies which exact.py --against removed."""
    if record.metadata.get(UNJOINED_KEY):
        raise UserError(f"Record {record.id} comes from an output of exact.py --against. {_ADVICE}")
    return count_copies(record)
