"""The `foundry` command: `foundry data filters quality …` is `python data/filters/quality.py …`."""

import ast
import importlib
import sys
from pathlib import Path

from llm_foundry.shared.cli import script
from llm_foundry.shared.utils.errors import UserError, suggest
from llm_foundry.shared.utils.install import ROOT

DOMAINS = ("data", "tokenizer", "distributed", "alignment", "synthetic", "evals", "merge", "tools")


def find_scripts() -> dict[tuple[str, ...], Path]:
    """Map the words of each command to its file. Scripts in tools/ go by their name alone."""
    scripts = {}
    for domain in DOMAINS:
        for path in sorted([*ROOT.glob(f"{domain}/*.py"), *ROOT.glob(f"{domain}/*/*.py")]):
            if b"\n@script(" in path.read_bytes():
                words = path.relative_to(ROOT).with_suffix("").parts
                scripts[words[1:] if domain == "tools" else words] = path
    return scripts


def _summary(path: Path) -> str:
    return (ast.get_docstring(ast.parse(path.read_bytes())) or "").split("\n")[0]


@script(extra=None)
def main(argv: list[str] | None = None) -> None:
    argv = sys.argv[1:] if argv is None else argv
    scripts = find_scripts()
    for words, path in scripts.items():
        if tuple(word.replace("-", "_") for word in argv[: len(words)]) == words:
            module = ".".join(("llm_foundry", *path.relative_to(ROOT).with_suffix("").parts))
            importlib.import_module(module).main(argv[len(words) :])
            return
    asked = tuple(argv[: next((i for i, word in enumerate(argv) if word.startswith("-")), len(argv))])
    # The other benchmarks are for developers.
    scripts = {words: path for words, path in scripts.items() if words[0] != "benchmarks" or words[1] == "gpu_check"}
    listed = {" ".join(words): path for words, path in scripts.items() if words[: len(asked)] == asked}
    if not listed:
        hint = suggest(" ".join(asked), (" ".join(words) for words in scripts))
        raise UserError(f"There is no command '{' '.join(asked)}'. {hint}")
    if argv[len(asked) :] not in ([], ["-h"], ["--help"]):
        raise UserError(f"Name a command before its flags: {', '.join(listed)}.")
    print("usage: foundry COMMAND [--help]\n")
    for name, path in listed.items():
        print(f"  {name:<{max(map(len, listed))}}  {_summary(path)}")
