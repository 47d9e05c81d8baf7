"""The examples in --help, run as they are written. Flags are added only to make them small, and to reach loopback."""

import os
import shutil
import socket
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest

from llm_foundry.shared.dispatcher import find_scripts
from llm_foundry.tools.pipeline.scripts import Script

from evals_helpers import published
from example_helpers import TWO_STEPS, build_workshop, crawl, examples_of, fill_cache, stocked_hub, words_in
from fake_openai import FakeServer, as_vllm
from helpers import ENCODE, PACK, ROOT, call, main, run
from model_helpers import find_llama_cpp
from web_helpers import LID_MODEL, unreliable

SCRIPTS = {path.relative_to(ROOT).as_posix(): words[0] for words, path in find_scripts().items()}
# The benchmarks' examples are the commands in docs/performance.md.
RUN_HERE = sorted(script for script, first in SCRIPTS.items() if first != "benchmarks")
RUN_HERE.remove("tools/cancel.py")  # its examples need jobs in a queue, which test_handover.py has

# Words to add to each example that holds the key.
ADDED = {
    "alignment/sft.py": ["--set", TWO_STEPS],
    "alignment/dpo.py": ["--set", TWO_STEPS],
    "alignment/reward.py": ["--set", TWO_STEPS],
    "alignment/grpo.py": ["--set", TWO_STEPS, "training.max_completion_length=4"],
    "alignment/distill.py": ["--set", TWO_STEPS],
    "--on-policy": ["training.max_completion_length=4"],
    "distributed/train.py": ["--set", TWO_STEPS, "training.warmup_steps=1"],
    "gym/generate.py": ["--count", "80"],
    "gym/assess.py": ["--max-new-tokens", "4"],
    "export_gguf.py": ["--llama-cpp", "{llama_cpp}", "--workers", "1"],
    "try_model.py": ["--max-new-tokens", "4"],
    "--output classifier": ["--epochs", "1", "--max-length", "8"],
    "--model classifier --min-score": ["--min-score=-9"],  # an untrained one
    "tokenizer/train_": ["--vocab-size", "400"],
    "--benchmarks portuguese": ["--limit", "1", "--num-fewshot", "0"],
    "--language sw en": ["--dry-run"],  # test_evals_languages.py has the data sets
    "quickstart.sh": ["--steps", "5"],
    "quickstart --output": ["--set", "steps=5", "tasks=1"],
    "experiments/example.toml": ["--dry-run"],  # test_experiments.py trains
    "doctor.sbatch": ["--sizes", "1M"],
    "subset.py": ["--tokens", "1k"],
    "packed/web packed/books": ["--tokens", "1k"],
    "--crawl": ["--server", "{crawl}"],
    "hi bn --executor slurm": ["--lid-model", str(LID_MODEL)],
    "--model Qwen/Qwen3-32B": ["--backend", "vllm"],
    "135M-Instruct --prompt": ["--backend", "vllm"],
    "--kind chats": ["--model", "instruct", "--count", "4", "--max-new-tokens", "8", "--dry-run"],
    "--endpoint": ["--endpoint", "{endpoint}"],
    "PROVIDER/NAME": ["--model", "openai/Qwen/Qwen3-32B", "--endpoint", "{endpoint}"],
}


def chats_as_tokens():
    run(ENCODE, input="chats.jsonl", tokenizer="tok", output="tokens", overwrite=True)


def one_packed_folder():
    shutil.rmtree("packed")
    run(PACK, input="tokens", output="packed", seq_len=16)


def two_packed_sources():
    for name, copy in {"train": "web", "validation": "books"}.items():
        shutil.copytree(f"packed/{name}", f"packed/{copy}", dirs_exist_ok=True)


def a_project_and_a_request():
    run("data/filters/exact", input="fineweb2", output="runs/pt/unique")
    Path("request.csv").write_text("url\nhttps://example.com.br/about\n")


# Where a name stands for something else than in other examples.
BEFORE = {"--input tokens --output assistant": chats_as_tokens, "--input packed ": one_packed_folder}
BEFORE["packed/web packed/books"] = two_packed_sources
BEFORE["--models adapted instruct"] = lambda: shutil.copytree("assistant", "adapted")
BEFORE["--urls request.csv"] = a_project_and_a_request


@pytest.fixture(scope="module")
def workshop(build_once):
    return build_once("workshop", build_workshop)


@pytest.fixture
def addresses(workshop, tmp_path, monkeypatch):
    """Work in a copy of the workshop, with stand-ins for all hosts, and no way to any other."""

    def only_loopback(host, *rest, **named):
        assert host in (None, "127.0.0.1", "localhost"), host
        return resolve(host, *rest, **named)

    def load_dataset(path, *rest, **named):
        import datasets

        row = {"question": "How many?", "answer": "#### 7", "answerKey": "A"}
        row["choices"] = {"text": ["one", "two"], "label": ["A", "B"]}
        rows = datasets.Dataset.from_list([row | {"question": f"How many of the {n} are left?"} for n in range(8)])
        if path.endswith(("gsm8k", "ai2_arc")):
            return datasets.DatasetDict(train=rows, validation=rows, test=rows)
        return published("pt")(path, *rest, **named)

    resolve = socket.getaddrinfo
    monkeypatch.setattr(socket, "getaddrinfo", only_loopback)
    monkeypatch.setattr("datasets.load_dataset", load_dataset)
    monkeypatch.chdir(shutil.copytree(workshop, tmp_path / "work", symlinks=True))
    fill_cache()
    with (
        stocked_hub(workshop, tmp_path / "hub") as hub,
        unreliable(crawl(), lambda path: None) as (server, _),
        FakeServer(model="Qwen/Qwen3-32B") as model,
    ):
        os.environ.update(as_vllm(tmp_path / "site"), LLM_FOUNDRY_ACCOUNT="ours", HF_ENDPOINT=hub.url)
        os.environ["OPENAI_API_KEY"] = "dummy_key"
        os.environ["PATH"] = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
        yield {"crawl": server, "endpoint": model.flags["endpoint"]}


def added_to(example):
    return [word for key, more in ADDED.items() if key in " ".join(example.split()) for word in more]


def carry_out(example, addresses, get_cluster):
    """Return the exit code, and what was printed."""
    program, script, *words = words_in(example)
    words += added_to(example)
    if example.startswith("source"):
        result = subprocess.run(["bash", "-ec", f"{example}; echo $SBATCH_PARTITION"], capture_output=True, text=True)
        return result.returncode, result.stdout.strip()
    if program == "sbatch":
        return 0, get_cluster().succeed(script, *words, cwd=Path.cwd())
    if "--executor slurm" in example or ("submit.py" in script and "--dry-run" not in example):
        with ExitStack() as stack:
            cluster = get_cluster()
            server = "--crawl" in example and stack.enter_context(cluster.serving(crawl(), Path.cwd()))
            result = cluster.run(program, script, *(word.format(crawl=server) for word in words), cwd=Path.cwd())
            cluster.drain()
        return result.returncode, result.stdout + result.stderr
    words = [str(find_llama_cpp()) if word == "{llama_cpp}" else word for word in words]
    # quickstart.sh installs, and then runs this.
    words = [addresses.get(word[1:-1], word) if word[0] == "{" else word for word in words]
    return call(script.replace(".sh", ".py").removesuffix(".py"), *words)


@pytest.mark.full
@pytest.mark.parametrize("script", RUN_HERE)
def test_the_examples_run(script, addresses, request):
    for example in examples_of(script):
        words = words_in(example)
        next((prepare for key, prepare in BEFORE.items() if key in example), lambda: None)()
        outputs = [words[at + 1] for at, word in enumerate(words) if word == "--output"]
        for name in [*outputs, *["checkpoints"] * (script == "distributed/train.py")]:
            shutil.rmtree(name, ignore_errors=True)
        code, printed = carry_out(example, addresses, lambda: request.getfixturevalue("cluster"))
        assert code == 0 and printed, f"{example}\n{printed}"
        for output in map(Path, outputs if "--dry-run" not in [*words, *added_to(example)] else ()):
            assert output.is_file() or any(output.rglob("manifest.json")) or "download" in script, (
                f"{example}\n{printed}"
            )


@pytest.mark.parametrize("script", SCRIPTS)
def test_the_examples_pass_the_scripts_own_checks(script, monkeypatch):
    monkeypatch.chdir(ROOT)
    found = Script(script)
    names = (found.name, found.name.replace(".py", ".sh"))
    examples = [words_in(example) for example in examples_of(script)]
    own = [words[at + 1 :] for words in examples for at, word in enumerate(words) if word in names]
    assert own
    for words in own:
        if script == "tools/submit.py":
            words, submitted = found.module.split_argv(found.parser(), words)
            Script.find(words[-1]).check(submitted)
        found.check(words)


if __name__ == "__main__":
    main(__file__)
