"""English text that is on every machine: the documentation inside Python and the installed libraries."""

import importlib.util
import json
import os
import re
import sysconfig
from collections.abc import Iterator
from pathlib import Path

from llm_foundry.shared.files import atomic_write

LIBRARIES = ("numpy", "scipy", "networkx", "sympy", "pandas", "torch")
FILES = 8  # several, so that the stages have something to share among workers
_DOCSTRING = re.compile(r'^[ \t]*r?"""(.*?)"""', re.MULTILINE | re.DOTALL)
_MARKUP = re.compile(r":\w+:(?=`)|[`*]")


def write_documentation(folder: Path, max_bytes: int) -> None:
    """Write one record for each module that has prose, up to `max_bytes` of text."""
    lines, size = [], 0
    for name, path in _modules():
        docstrings = _DOCSTRING.findall(path.read_text(encoding="utf-8", errors="replace"))
        paragraphs = dict.fromkeys(paragraph for docstring in docstrings for paragraph in _prose(docstring))
        if text := "\n".join(paragraphs):
            lines.append(json.dumps({"id": name, "text": text}) + "\n")
            if (size := size + len(text)) >= max_bytes:
                break
    for number in range(FILES):
        with atomic_write(folder / f"{number}.jsonl") as file:
            file.write("".join(lines[number::FILES]).encode())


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
