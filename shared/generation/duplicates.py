"""Removal of duplicates as blocks are joined. Only then is their order the same for any number of tasks."""

import gzip
import json
from collections import Counter, defaultdict

from llm_foundry.shared.generation.journal import BlockFile, BlockFileWriter
from llm_foundry.shared.generation.workflow import Workflow, WorkflowResult
from llm_foundry.shared.inputs.records import Record
from llm_foundry.shared.stages.output_dir import OutputDir
from llm_foundry.shared.utils.files import digest


class DuplicateFilter:
    """Remembers the rows of the blocks that it has seen."""

    def __init__(self, workflow: Workflow, keep_rejected: str) -> None:
        self.workflow, self.keep_rejected = workflow, keep_rejected
        self.seen: set[str] = set()

    def filter_block(self, block: BlockFile, folder: OutputDir) -> BlockFile:
        """Return a copy of the block, in which a row that came before is rejected."""
        parts: defaultdict[str, bytes] = defaultdict(bytes)
        for place, content in block.read_parts():
            parts[place] += content
        counts = (block.read_header() or {})["counts"]
        with BlockFileWriter(folder, self.keep_rejected) as output:
            output.read, output.rejected = counts.pop("read"), Counter(counts.pop("rejected"))
            output.totals.update({name: value for name, value in counts.items() if name != "written"})
            if parts["rejected"]:
                output.copy_lines("rejected", gzip.decompress(parts["rejected"]))
            for row in map(json.loads, gzip.decompress(parts["data"]).splitlines()):
                key = digest(self.workflow.get_duplicate_key(row) or row["id"])
                record = Record(row.pop("id"), "", row.pop("metadata"), row)
                output.add(WorkflowResult(record, "duplicate" if key in self.seen else None))
                self.seen.add(key)
            output.seal(copy := BlockFile(block.path.with_suffix(".unique")))
        return copy
