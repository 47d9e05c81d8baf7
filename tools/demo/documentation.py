"""English text that is on every machine: the documentation inside Python and the installed libraries."""

import importlib.util
import os
import re
import sysconfig
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from llm_foundry.shared.flags import OutputOptions
from llm_foundry.shared.inputs.records import Record
from llm_foundry.shared.record_stage import UnitOutput
from llm_foundry.shared.stages.fingerprint import StageJob
from llm_foundry.shared.stages.manifest import find_manifest
from llm_foundry.shared.stages.output_dir import OutputDir
from llm_foundry.shared.stages.runner import run_stage
from llm_foundry.shared.utils.files import digest

LIBRARIES = ("numpy", "scipy", "networkx", "sympy", "pandas", "torch")
FILES = 8  # several, so that the stages have something to share among workers
_DOCSTRING = re.compile(r'^[ \t]*r?"""(.*?)"""', re.MULTILINE | re.DOTALL)
_MARKUP = re.compile(r":\w+:(?=`)|[`*]")


def write_documentation(out: OutputOptions, characters: int) -> None:
    """Write one record for each module that has prose, until there are `characters` of text."""
    job = StageJob(out.script, {"characters": characters}, [])
    records: list[Record] = []
    earlier = find_manifest(out.output)
    # Libraries get updated, and a run that has begun must keep its input.
    if earlier and (earlier["script"], earlier["settings"]) == (job.script, job.settings):
        job = replace(job, inputs=earlier["inputs"])
    else:
        records = _records(characters)
        job = replace(job, inputs=[{"name": "documentation", "hash": digest([record.text for record in records])}])

    def work(folder: OutputDir) -> dict[str, Any]:
        found = records or _records(characters)
        for number in range(FILES):
            with UnitOutput(folder, f"{number:05d}", "none") as output:
                for record in found[number::FILES]:
                    output.write(record)
        return {"kind": "records", "counts": {"read": len(found), "written": len(found), "rejected": {}}}

    run_stage(job, out, work)


def _records(characters: int) -> list[Record]:
    records, size = [], 0
    for name, path in _modules():
        docstrings = _DOCSTRING.findall(path.read_text(encoding="utf-8", errors="replace"))
        paragraphs = dict.fromkeys(paragraph for docstring in docstrings for paragraph in _prose(docstring))
        if text := "\n".join(paragraphs):
            records.append(Record(name, text, {}))
            if (size := size + len(text)) >= characters:
                break
    return records


def _modules() -> Iterator[tuple[str, Path]]:
    roots = {"python": Path(sysconfig.get_path("stdlib"))}
    for library in LIBRARIES:
        if (spec := importlib.util.find_spec(library)) and spec.origin:
            roots[library] = Path(spec.origin).parent
    for library, root in roots.items():
        for folder, below, names in os.walk(root):
            below[:] = sorted(name for name in below if name not in ("site-packages", "dist-packages", "test", "tests"))
            for path in (Path(folder, name) for name in sorted(names) if name.endswith(".py")):
                yield f"{library}/{path.relative_to(root)}", path


def _prose(docstring: str) -> Iterator[str]:
    """Yield the paragraphs that are sentences, each on one line, and leave out code and tables."""
    for block in re.split(r"\n\s*\n", docstring):
        words = _MARKUP.sub("", block).split()
        plain = sum(word.strip(".,;:()'\"").isalpha() for word in words)
        if len(words) >= 6 and words[-1].endswith(".") and plain >= 0.85 * len(words) and "---" not in block:
            yield " ".join(words)
