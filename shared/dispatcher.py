"""The `foundry` command: `foundry data filters quality …` is `python data/filters/quality.py …`."""

import ast
import importlib
import sys
from itertools import groupby
from pathlib import Path

from llm_foundry.shared.cli import script
from llm_foundry.shared.utils.errors import UserError, suggest
from llm_foundry.shared.utils.install import ROOT

DOMAINS = ("data", "tokenizer", "distributed", "alignment", "synthetic", "evals", "merge", "tools")
# What `foundry` lists, in the order of use. The other benchmarks are for developers.
COMMANDS_BY_TASK = {
    "Run a whole chain": "quickstart, run, status, cancel",
    "Get text": "data cc download_fineweb2, data formatting convert, data cc download, data cc extract, "
    "data cc fineweb2, data cc robots, download, example_text",
    "Clean it": "corpus_stats, data filters language, data filters calibrate, data filters quality, "
    "data filters exact, data filters minhash, data filters passages, data filters train_classifier, "
    "data filters run_classifier, data filters run_blocks, data formatting stratify, "
    "data tokenization decontaminate, takedown",
    "Make tokens": "tokenizer extend, tokenizer train_bpe, tokenizer train_sentencepiece, tokenizer compare, "
    "count_tokens, data tokenization encode, data tokenization import_tokens, data tokenization split, "
    "data tokenization pack, subset, data tokenization export",
    "Decide what to train": "distributed plan, experiment, mixture",
    "Prepare a model": "inspect_model, merge transplant, synthetic replay, resize_embeddings, reset_weights",
    "Train": "distributed train, distributed validate, summarize_run, distributed show_batch, distributed rewind, "
    "distributed export, distributed convert_config",
    "Make data for an assistant": "synthetic generate, synthetic constitutional, synthetic agents record, "
    "data filters conversations, alignment gym generate",
    "Post-train": "alignment sft, alignment distill, alignment dpo, alignment reward, alignment grpo, merge combine",
    "Evaluate": "try_model, evals run, evals report, evals select_tasks, evals judge, alignment gym assess, "
    "alignment gym score",
    "Publish": "verify, report, export_gguf, upload",
    "Use a cluster": "doctor, benchmarks gpu_check, submit, env",
}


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
    paths = {" ".join(words): path for words, path in scripts.items()}
    tasks = {name: task for task, names in COMMANDS_BY_TASK.items() for name in names.split(", ")}
    tasks |= {name: "Other" for name in paths if name not in tasks and not name.startswith("benchmarks ")}
    listed = [name for name in tasks if tuple(name.split()[: len(asked)]) == asked]
    if not listed:
        raise UserError(f"There is no command '{' '.join(asked)}'. {suggest(' '.join(asked), tasks)}")
    if argv[len(asked) :] not in ([], ["-h"], ["--help"]):
        raise UserError(f"Name a command before its flags: {', '.join(listed)}.")
    print("usage: foundry COMMAND [--help]")
    for task, names in groupby(listed, tasks.get):
        print(f"\n{task}")
        for name in names:
            print(f"  {name:<{max(map(len, listed))}}  {_summary(paths[name])}")
